"""Before, between and after the Trainer's calls."""

import contextlib
import copy
import gc
import io
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.utilities.model_summary import summarize
from torch.utils.data import DataLoader

import dszero
from dszero.zero import capacity
from tests.support.training import (
    DDP,
    Net,
    assert_close,
    dataset,
    every_stage,
    fit,
    hooks,
    lightning_log,
    loader,
    trainer_for,
)

pytestmark = [pytest.mark.ranks]


def run_everything(stage):
    model, trainer = Net(), trainer_for(stage, max_epochs=1)
    results = [trainer.validate(model, loader(stage), verbose=False), trainer.predict(model, loader(stage))]
    trainer.fit(model, loader(stage), loader(stage))
    results.append(trainer.test(model, loader(stage), verbose=False))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, loader(stage))
    trainer_for(stage).fit(model, loader(stage))
    return [*results, trainer.predict(model, loader(stage)), model.state_dict(), trainer.global_step]


@every_stage
def test_any_order_of_calls_and_a_second_fit(stage):
    assert_close(run_everything(stage), run_everything(DDP))


@every_stage
def test_training_goes_on_after_inference_mode(stage):
    # Lightning turns inference mode off under gloo, and leaves it on under NCCL.
    with mock.patch("lightning.pytorch.loops.utilities._distributed_is_initialized", lambda: False):
        seen = []
        watch = hooks(on_validation_batch_start=lambda *_: seen.append(torch.is_inference_mode_enabled()))
        model, trainer = Net(), trainer_for(stage, callbacks=[watch, dszero.callbacks.ShardedEMA()])
        for epochs in (1, 2):
            trainer.validate(model, loader(stage), verbose=False)
            trainer.fit_loop.max_epochs = epochs
            trainer.fit(model, loader(stage))
    assert seen and all(seen)
    assert_close(model, fit(DDP, fit(DDP, max_epochs=1), max_epochs=1))


@every_stage
def test_ranks_may_have_different_numbers_of_batches_to_predict(stage):
    data = DataLoader(dataset(5), 1)
    assert_close(trainer_for(stage).predict(Net(), data), trainer_for(DDP).predict(Net(), data))


def test_steps_may_return_anything_at_stage_3():
    model = Net()
    model.predict_step = lambda batch, batch_idx: (model(batch[0]).argmax(-1).cpu().numpy(), 1.5)[batch_idx % 2]
    first, second = trainer_for(3).predict(model, loader(3, 2))
    assert first.tolist() == trainer_for(DDP).predict(Net(), loader(DDP, 2))[0].argmax(-1).tolist()
    assert second == 1.5


def attributes(model):
    hook_counts = {
        name: {key: len(value) for key, value in vars(module).items() if key.endswith("_hooks")}
        for name, module in model.named_modules()
    }
    return {
        "modules": {name: (set(vars(module)), type(module._parameters)) for name, module in model.named_modules()},
        "parameters": {name: (set(vars(p)), type(p), p.device, p.shape) for name, p in model.named_parameters()},
        "hooks": hook_counts,
        "linear": torch.nn.functional.linear,
    }


@every_stage
def test_the_module_is_ordinary_after_fit(stage):
    expected = fit(DDP)
    untouched = attributes(expected)
    model = fit(stage)
    assert attributes(model) == untouched
    assert model.head.weight is model.embed.weight
    assert model.trainer.strategy.engine is None
    tokens = torch.arange(5)
    if dist.get_rank() == 0:  # None of this needs the other ranks.
        assert_close(copy.deepcopy(model)(tokens), expected(tokens))
        torch.save(model.hidden.state_dict(), file := io.BytesIO())
        assert file.tell() < 30_000


@every_stage
def test_deleting_the_trainer_and_the_model_frees_them(stage):
    references = []
    note = hooks(on_train_end=lambda trainer, _: references.append(weakref.ref(trainer.strategy.engine)))
    model = fit(stage, callbacks=[note])
    references += map(weakref.ref, [model, model.trainer, model.embed.weight, model.trainer.optimizers[0]])
    del model, note  # Lightning gives each callback the module's `log`.
    gc.collect()
    assert not (alive := [type(reference()) for reference in references if reference() is not None]), alive


@pytest.mark.filterwarnings("ignore:.*so they stay sharded")
def test_a_model_too_large_for_the_host_stays_sharded_and_says_so(tmp_path):
    with mock.patch.object(capacity, "free_bytes", lambda _: 1000):
        with pytest.warns(match="stay sharded") if dist.get_rank() == 0 else contextlib.nullcontext():
            model = fit(3)
        with pytest.raises(dszero.ShardError, match="gathered"):
            model(torch.arange(3))
        assert summarize(model).total_parameters == summarize(Net()).total_parameters
        model.trainer.save_checkpoint(tmp_path / "sharded.ckpt")
        results = model.trainer.test(model, loader(3), verbose=False)
        fit(3, model)
    expected = fit(DDP)
    assert_close(torch.load(tmp_path / "sharded.ckpt", "cpu")["state_dict"], expected)
    assert_close(results, expected.trainer.test(expected, loader(DDP), verbose=False))
    assert_close(fit(2, model), fit(DDP, fit(DDP, expected)))


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:.*so they stay sharded")
def test_uneven_batches_are_refused_where_the_model_fits_on_no_rank():
    with (
        mock.patch.object(capacity, "free_bytes", lambda _: 1000),
        pytest.raises(dszero.ConfigError, match=r"\[3\], \[2\]"),
    ):
        trainer_for(3).predict(Net(), DataLoader(dataset(5), 1))


@every_stage
def test_the_model_trains_again_after_an_exception(stage):
    def fail(trainer, *_):
        if trainer.global_step == 2:
            raise KeyError("the user's")

    models = [Net(), Net()]
    for strategy, model in zip((stage, DDP), models, strict=True):
        with pytest.raises(KeyError, match="the user's"):
            fit(strategy, model, callbacks=[hooks(on_train_batch_start=fail)])
        fit(strategy, model)
    assert_close(*models)


@every_stage
def test_the_real_engine_shards_what_the_stage_says(stage):
    seen = {}

    def look(trainer, module, *_):
        seen.update(dszero.tensors.state_bytes(module, trainer.optimizers), engine=trainer.strategy.engine)
        seen.update(stage=seen["engine"].zero_optimization_stage(), steps=seen["engine"].global_steps)

    model = fit(stage, callbacks=[hooks(on_train_batch_end=look)], accumulate_grad_batches=3)
    assert (type(seen["engine"]).__name__, seen["stage"], seen["steps"]) == ("DeepSpeedEngine", stage, 2)
    assert model.trainer.strategy.deepspeed_config["train_batch_size"] == 36
    trained, everything = (4 * sum(p.numel() for p in model.parameters() if p.requires_grad or f) for f in (0, 1))
    for kind, whole, first_stage in (
        ("optimizer", 2 * trained, 1),
        ("gradients", trained, 1),
        ("weights", everything, 3),
    ):
        assert seen[kind] == pytest.approx(whole / (dist.get_world_size() if stage >= first_stage else 1), rel=0.01)


@pytest.mark.ranks(2)
def test_start_up_prints_a_summary():
    class Hooked(Net):
        def train_dataloader(self):
            return loader(3)

    with lightning_log() as lines:
        trainer_for(3, accumulate_grad_batches=2).fit(Hooked())
    if dist.get_rank() == 0:
        summary = "\n".join(line for line in lines if line.startswith("dszero"))
        assert "ZeRO stage 3, 2 c" in summary
        assert "precision 32-true, global batch 24" in summary
        assert "887.4 KiB of state a rank" in summary  # Half of 115,738 weights, and of 3 x 112,876 that train.
