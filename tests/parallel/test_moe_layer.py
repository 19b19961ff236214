"""DeepSpeed's `MoE` layer in a user's own model, with and without `parallel.expert`."""

import functools

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import dszero
from dszero.callbacks import GradientMonitor, ShardedEMA
from tests.support import parallel
from tests.support.decoders import WORDS
from tests.support.parallel import loader
from tests.support.training import ALONE, DDP, assert_close, every_stage, fit, hooks, trainer_for

train = functools.partial(parallel.train, "expert")
assert_trains_right = functools.partial(parallel.assert_trains_right, "expert")
flat_stages = pytest.mark.parametrize("stage", [0, 1, 2])


class Sparse(L.LightningModule):
    """The ranks' batches differ in size, and so do their experts' capacities."""

    def __init__(self, expert=None, **options):
        from deepspeed.moe.layer import MoE

        super().__init__()
        torch.manual_seed(0)
        expert = expert or nn.Sequential(nn.Linear(16, 23), nn.Tanh(), nn.Linear(23, 16))
        options = {"num_experts": 4, "k": 2, "top2_2nd_expert_sampling": False, "use_rts": False} | options
        self.embed, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, WORDS)
        self.layers = nn.ModuleList(MoE(16, expert, **options) for _ in range(2))
        for param in self.layers.parameters():
            nn.init.normal_(param, std=0.3)

    def expert(self, index):
        return self.layers[0].deepspeed_moe.experts.deepspeed_experts[index]

    def training_step(self, batch):
        features, balance = self.embed(batch.input_ids), 0
        for layer in self.layers:
            output, loss, _ = layer(features)
            features, balance = features + output, balance + 0.1 * loss
        return (
            F.cross_entropy(self.head(features).flatten(0, 1).float(), batch.input_ids.roll(1, 1).flatten()) + balance
        )

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True, batch_size=1)

    def configure_optimizers(self):
        groups = [{"params": [p for p in self.parameters() if p.ndim == n], "lr": 0.01 * n} for n in (1, 2)]
        optimizer = torch.optim.AdamW(groups, eps=1e-2, fused=True)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}]


@flat_stages
@pytest.mark.parametrize("ranks", [2, 4])
def test_with_clipping_accumulation_groups_and_callbacks(stage, ranks, on_ranks):
    on_ranks(ranks, trains_right, stage)


def trains_right(stage):
    def edit(trainer, module, optimizer):
        for weight in (module.expert(0)[0].weight, module.expert(3)[2].bias):
            dszero.tensors.write(weight, "weight", dszero.tensors.read(weight).flip(0))
            dszero.tensors.update_grads(weight, lambda gradient: gradient * 2, local=True)
        with dszero.gathered(module.expert(2)):
            module.expert(2)[0].weight.data[:, 3] *= 0.5

    callbacks = lambda: [hooks(on_before_optimizer_step=edit), GradientMonitor(1), ShardedEMA(0.5)]  # noqa: E731
    models = assert_trains_right(stage, Sparse, callbacks=callbacks)
    for name in ("grad_norm/total", "update_ratio/total"):
        assert_close(*(model.trainer.callback_metrics[name] for model in models))


@pytest.mark.ranks(2)
@every_stage
def test_without_the_setting_it_is_an_ordinary_module(stage):
    assert_trains_right(stage, Sparse, size=1)


def with_frozen(*indices):
    model = Sparse()
    for index in indices:
        model.expert(index).requires_grad_(False)
    return model


def with_one_trained():
    model = Sparse().requires_grad_(False)
    model.expert(3).requires_grad_(True)
    return model


MODELS = {
    "one choice, no drops": lambda: Sparse(k=1, drop_tokens=False),
    "three choices and a residual": lambda: Sparse(k=3, use_residual=True),
    "an expert mixes its rows": lambda: Sparse(
        nn.Sequential(nn.Linear(16, 16), nn.BatchNorm2d(1, track_running_stats=False))
    ),
    "an expert is frozen": lambda: with_frozen(2),
    "a rank's experts are frozen": lambda: with_frozen(0, 1),
    "one expert alone trains": with_one_trained,
}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", [0, 2])
@pytest.mark.parametrize("name", MODELS)
def test_other_models(name, stage):
    assert_trains_right(stage, MODELS[name])


@pytest.mark.ranks(4)
def test_with_recomputation_offload_and_small_buckets():
    engine = {"zero_optimization": {"reduce_bucket_size": 500}}
    settings = {"activation_checkpointing": True, "offload": {"optimizer": "cpu"}, "deepspeed": engine}
    assert_trains_right(2, Sparse, settings=settings)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("stage", "precision"), [(0, "bf16-true"), (2, "bf16-true"), (1, "16-true")])
def test_half_precision_is_as_near_as_with_all_experts(stage, precision):
    parallel.assert_as_near_as_unsplit("expert", stage, precision, Sparse)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("format", ["full", "sharded"])
def test_a_checkpoint_resumes_under_other_meshes_and_ddp(format, tmp_path):
    runs, path = [(2, 2), (DDP if format == "full" else 3, 1), (0, 2), (1, 4), (2, 2)], None
    for epoch, (stage, size) in enumerate(runs, 1):
        settings = {"checkpoint": {"format": format}, "parallel": {"expert": size}}
        flags = {"max_epochs": epoch, "callbacks": [saver := ModelCheckpoint(tmp_path / str(epoch))], "ckpt_path": path}
        model, path = fit(stage, Sparse(), settings, data=loader(8), **flags), saver.best_model_path
    assert_close(model, fit(DDP, Sparse(), max_epochs=len(runs), data=loader(8)))


class Regrouped(Sparse):
    def configure_optimizers(self):
        from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

        return torch.optim.AdamW(split({"params": list(self.parameters()), "name": "all"}, 1000), 0.01, eps=1e-2)


@pytest.mark.ranks(2)
def test_deepspeeds_helper_makes_the_same_groups_as_on_one_device():
    models = assert_trains_right(2, Regrouped)
    actual, expected = ([len(group["params"]) for group in each.trainer.optimizers[0].param_groups] for each in models)
    assert actual == expected and len(actual) > 3


@pytest.mark.ranks(2)
def test_evaluation_and_a_later_trainer():
    model, data = train(2, Sparse()), loader(4)
    actual = trainer_for(2, {"parallel": {"expert": 2}}).validate(model, data, verbose=False)
    assert_close(actual, trainer_for(DDP).validate(model, data, verbose=False))
    assert_close(train(3, model, 1), train(ALONE, train(ALONE, Sparse())))


@pytest.mark.ranks(4)
def test_the_planner_predicts_its_state_and_leaves_out_stage_3():
    def look(trainer, module, *_):
        held.append(sum(dszero.tensors.state_bytes(module, trainer.optimizers).values()))

    held, options = [], {"devices": dist.get_world_size(), "device_memory": "1GiB", "parallel": {"expert": 2}}
    candidates = dszero.plan(Sparse(), parallel.batches(1)[0], **options).candidates
    train(2, Sparse(), window=1, callbacks=[hooks(on_train_batch_end=look)])
    assert candidates[2].weights + candidates[2].gradients + candidates[2].optimizer == pytest.approx(
        held[-1], rel=0.05
    )
    assert max(each.choice.stage for each in candidates) == 2


REFUSED = {
    "Build MoE without ep_size, and set parallel.expert=2": (2, 1, lambda: Sparse(ep_size=2)),
    "does not work at stage 3. Set stage=2": (3, 2, Sparse),
    "have experts of their own": (2, 2, lambda: Sparse(Sparse().layers[0])),
    "has buffers": (2, 2, lambda: Sparse(nn.Sequential(nn.Linear(16, 16), nn.BatchNorm2d(1)))),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_right(message):
    stage, size, make = REFUSED[message]
    with pytest.raises(dszero.ConfigError, match=message):
        train(stage, make(), size)
