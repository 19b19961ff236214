"""`dszero.verify` and `dszero verify`."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import dszero
from dszero.recipes import GPT, TextData
from dszero.runner import runner
from tests.support.processes import finished
from tests.support.ranks import devices
from tests.support.training import Net, dataset, every_stage, hooks


def verify(model=Net, data=None, settings=None, **flags):
    strategy = dszero.DSZeroStrategy(parallel_devices=devices(dist.get_world_size()), **(settings or {}))
    return dszero.verify(model, data or DataLoader(dataset(48), 4, shuffle=True), strategy=strategy, devices=1, **flags)


@pytest.mark.ranks
@every_stage
def test_a_sound_model_agrees_and_stays_as_it_was(stage):
    model = Net()
    model.norm = nn.Sequential(model.norm, nn.Dropout(0.2))
    result = verify(model, None, {"stage": stage}, steps=4, accumulate_grad_batches=2, gradient_clip_val=0.1)
    assert result and result.steps == 4 and str(result).endswith("The runs agree."), str(result)
    assert torch.equal(model.embed.weight, Net().embed.weight)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("settings", "precision"),
    [
        ({"stage": 3}, "32-true"),
        ({"pipeline": {"stages": 2}}, "32-true"),
        ({"stage": 3}, "bf16-mixed"),
        ({}, "bf16-true"),
    ],
)
def test_plain_adam_on_a_transformer_raises_no_false_alarm(settings, precision):
    result = verify(lambda: GPT(width=32, context=16), TextData(None, 4, 16), settings, precision=precision)
    assert result, str(result)


def scale_by_local_norm(trainer, module, optimizer):
    """The planted fault: under DDP this is the whole gradient's norm, and under dszero a slice's."""
    if trainer.global_step == 2:
        norm = dszero.tensors.read(module.embed.weight, "grad", local=True).norm()
        dszero.tensors.update_grads(module.back.weight, lambda gradient: gradient * norm, local=True)


@pytest.mark.ranks(2)
def test_it_names_the_step_and_the_parameter_of_a_planted_fault():
    result = verify(settings={"stage": 3}, callbacks=[hooks(on_before_optimizer_step=scale_by_local_norm)])
    assert not result and "first differ at step 3, in the gradient norm of back.weight" in str(result)


@pytest.mark.ranks
def test_it_catches_a_fault_of_ours():
    with mock.patch.object(runner, "clip", return_value=torch.tensor(0.0)):
        first = verify(gradient_clip_val=0.01).first_difference
    assert (first.step, first.quantity, first.parameter) == (1, "weight", "temperature")


def under_dszero(action):
    return hooks(
        on_train_batch_start=lambda trainer, module, *_: hasattr(trainer.strategy, "engine") and action(module)
    )


class Slow(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(3))
        self.teacher = nn.Linear(2, 2).requires_grad_(False)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([param for param in self.parameters() if param.requires_grad], lr=1e-6)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return [optimizer], [{"scheduler": plateau, "monitor": "val_loss"}]


FAULTS = {
    "update": lambda module: module.trainer.optimizers[0].param_groups[0].update(lr=0),
    "buffer": lambda module: module.count.add_(1),
    "weight": lambda module: module.teacher.bias.data.add_(1),
}


@pytest.mark.ranks
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("quantity", FAULTS)
@pytest.mark.filterwarnings("ignore:ReduceLROnPlateau conditioned on metric")
def test_it_sees_tiny_steps_buffers_and_frozen_weights(quantity, precision):
    result = verify(Slow, callbacks=[under_dszero(FAULTS[quantity])], precision=precision, limit_train_batches=2)
    assert result.first_difference.quantity == quantity


@pytest.mark.ranks
def test_it_leaves_the_seed_and_the_strategy_as_they_were():
    strategy = dszero.DSZeroStrategy(parallel_devices=devices(dist.get_world_size()))
    state, variables = torch.get_rng_state(), os.environ.get("PL_GLOBAL_SEED")
    assert dszero.verify(Slow, DataLoader(dataset(48), 4), strategy=strategy, devices=1)
    assert torch.equal(torch.get_rng_state(), state) and os.environ.get("PL_GLOBAL_SEED") == variables
    assert strategy.accelerator is None and strategy.lightning_module is None


@pytest.mark.ranks
def test_it_tells_unequal_data_from_unequal_training():
    own = torch.Generator().manual_seed(0)
    data = DataLoader(dataset(48), 4, shuffle=True, generator=own)
    assert "different batches at step 1" in str(verify(data=data, use_distributed_sampler=False))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"steps": 0}, "steps: 0"), ({"tolerance": -1}, "tolerance: -1"), ({"strategy": "ddp"}, "cannot be verified")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(dszero.ConfigError, match=message):
        dszero.verify(Net, **arguments)


FAULTY = """
import dszero
from examples.hydra_project.regression import Regressor

class Faulty(Regressor):
    def on_train_batch_start(self, *_):
        self.net[0].bias.data += dszero.tensors.read(self.net[0].bias, local=True).sum()
"""


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_commands_status_says_whether_the_runs_agree(tmp_path):
    command = ["-m", "dszero", "verify", "strategy.stage=3", "trainer.devices=2"]
    assert finished(*command, cwd=tmp_path).count("The runs agree.") == 1
    (tmp_path / "mine.py").write_text(FAULTY)
    own = ["model._target_=mine.Faulty", "data._target_=examples.hydra_project.regression.Sums", "--steps=2"]
    assert "first differ at step 1" in finished(*command, *own, cwd=tmp_path, status=3)
    assert {each.name.partition("-")[0] for each in tmp_path.iterdir()} <= {"output", "mine.py", "__pycache__"}
