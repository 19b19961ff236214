"""A setting takes effect, or is refused on every rank before training starts."""

import json
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.plugins import Precision, TorchCheckpointIO
from torch.utils.data import DataLoader

import dszero
from dszero.zero import capacity
from tests.support.pipelines import Chain
from tests.support.training import DDP, Net, assert_close, fit, loader, sharded_stages, trainer_for
from tests.trainer.test_optimizers import Optimized
from tests.trainer.test_parity import Scheduled

pytestmark = [pytest.mark.ranks]


def problems(*args, **kwargs):
    with pytest.raises(dszero.ConfigError) as raised:
        fit(*args, **kwargs)
    return raised.value.problems


def test_all_conflicts_come_in_one_error(tmp_path):
    path = tmp_path / f"{torch.distributed.get_rank()}" / "ds_config.json"
    config = {
        "gradient_clipping": 1.0,
        "gradient_accumulation_steps": 4,
        "train_micro_batch_size_per_gpu": 99,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW"},
        "scheduler": {"type": "WarmupLR"},
    }
    path.parent.mkdir()
    path.write_text(json.dumps(config, indent=0))
    found = problems(2, Scheduled("epoch"), {"deepspeed": path}, gradient_clip_val=0.01)
    own = [problem for problem in found if str(path) in problem]
    assert {problem.split()[0].split(".")[1] for problem in own} == set(config)
    assert any("line 2)" in problem and "gradient_clip_val=0.01" in problem for problem in own)


class OwnClipping(Precision):
    def clip_grad_by_norm(self, optimizer, clip_val):
        raise AssertionError


def changed(change):
    model = Net()
    change(model)
    return model


ASYNC, SHARDED = {"checkpoint": {"async_save": True}}, {"checkpoint": {"format": "sharded"}}
REFUSED = {
    "OwnClipping.clip_grad_by_norm": lambda: problems(2, plugins=[OwnClipping()]),
    "the plugin TorchCheckpointIO": lambda: problems(2, None, SHARDED, plugins=[TorchCheckpointIO()]),
    "ShardedEMA": lambda: problems(1, Chain(), {"pipeline": {"stages": 2}}, callbacks=[StochasticWeightAveraging(0.1)]),
    "save_last='link'": lambda: problems(2, None, ASYNC, callbacks=[ModelCheckpoint(save_last="link")]),
    "{step}": lambda: problems(2, None, ASYNC, callbacks=[ModelCheckpoint(filename="a", save_top_k=-1)]),
    "conflicts with GradientAccumulationScheduler": lambda: problems(
        2, None, {"deepspeed": {"gradient_accumulation_steps": 1}}, callbacks=[GradientAccumulationScheduler({1: 2})]
    ),
    "embed: sparse": lambda: problems(
        2, changed(lambda model: setattr(model.embed, "sparse", True)), {"optimizer_sharding": "elementwise"}
    ),
    "shares memory with hidden.bias": lambda: problems(
        1, changed(lambda model: setattr(model.norm.bias, "data", model.hidden.bias.data))
    ),
    "has no elements": lambda: problems(3, changed(lambda model: setattr(model, "none", torch.nn.Parameter()))),
    "is scripted": lambda: problems(3, changed(lambda model: setattr(model, "back", torch.jit.script(model.back)))),
    "No parameter": lambda: problems(2, Optimized(torch.optim.SGD).requires_grad_(False)),
    "no batch size": lambda: problems(
        2, None, {"deepspeed": {"train_batch_size": "auto"}}, data=DataLoader(list(loader(2, 4)), batch_size=None)
    ),
}


@pytest.mark.parametrize("phrase", REFUSED)
def test_what_could_not_take_effect(phrase):
    assert phrase in "\n".join(REFUSED[phrase]())


def test_what_does_not_fit_in_memory_is_refused_at_start_up(tmp_path):
    callbacks = [
        ModelCheckpoint(tmp_path),
        L.pytorch.callbacks.LambdaCallback(on_before_optimizer_step=lambda *_: None),
    ]
    with mock.patch.object(capacity, "free_bytes", lambda _: 100_000):
        gathering, saving = problems(2, callbacks=callbacks)
        fit(2, None, {**SHARDED, "gather_gradients": False}, callbacks=callbacks[:1])
    assert "LambdaCallback.on_before_optimizer_step needs" in gathering and "dszero.tensors" in gathering
    assert "Set checkpoint.format='sharded'" in saving


class WithoutOptimizer(Net):
    configure_optimizers = L.LightningModule.configure_optimizers

    def train_dataloader(self):
        return loader(DDP)


class WithDeepSpeedsSchedule(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(
            [p for p in self.parameters() if p.requires_grad], 0.02, eps=1e-2, weight_decay=0.1
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: [0, 0, 0.5, 1, 0.75, 0.5, 0.25][step])
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


@sharded_stages
def test_a_files_optimizer_and_scheduler_serve_a_module_that_has_none(stage):
    schedule = {"warmup_min_lr": "auto", "warmup_max_lr": "auto", "total_num_steps": "auto"}
    config = {
        "optimizer": {"type": "Adam", "params": {"lr": 0.02, "eps": 1e-2, "weight_decay": 0.1}},
        "scheduler": {"type": "WarmupDecayLR", "params": {**schedule, "warmup_num_steps": 2, "warmup_type": "linear"}},
        "train_batch_size": 12,
        "gradient_clipping": "auto",
    }
    model = WithoutOptimizer()
    trainer_for(stage, {"deepspeed": config}).fit(model)
    assert_close(model, fit(DDP, WithDeepSpeedsSchedule()))
    assert "configure_optimizers" not in vars(model)


def test_auto_without_a_source_names_its_key():
    config = {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "epsilon": 1}}}
    first, second = problems(2, WithoutOptimizer(), {"deepspeed": config})
    assert first.startswith('deepspeed.optimizer.params.lr: "auto" has no source')
    assert second.endswith("Did you mean eps?")
