"""Parameters that DeepSpeed's buffers cannot hold: float64, complex, and several types in one model."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dszero import tensors
from tests.support.training import (
    ALONE,
    DDP,
    WIDTH,
    Net,
    assert_close,
    assert_trains_as,
    both_formats,
    every_stage,
    fit,
    hooks,
)
from tests.trainer.test_unusual_steps import ALL_PARTITIONED

pytestmark = [pytest.mark.ranks]


class Exact(Net):
    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])


class WithLayer(Net):
    def __init__(self, dtype, optimizer=None):
        super().__init__()
        self.other, self.unused = nn.Linear(WIDTH, 1001, dtype=dtype), nn.Linear(3, 3, dtype=dtype)
        self.optimizer = optimizer

    def loss(self, batch):
        features = self.embed(batch[0]).to(self.other.weight.dtype)
        return super().loss(batch) + (self.other(features) - 1).abs().float().square().mean()

    def configure_optimizers(self):
        return self.optimizer(self.groups(), lr=0.01) if self.optimizer else super().configure_optimizers()


def settings_of(stage, **more):
    return {**(ALL_PARTITIONED if stage == 3 else {}), **more}


@every_stage
def test_double_precision(stage):
    flags = {"precision": "64-true", "gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
    actual = fit(stage, Exact(), settings_of(stage), **flags)
    assert actual.hidden.weight.dtype == torch.float64
    assert_close(actual, fit(DDP, Exact(), **flags), 1e-12)


@every_stage
@pytest.mark.parametrize("dtype", [torch.complex64, torch.float64], ids=str)
@pytest.mark.parametrize("window", [1, 2])
def test_a_layer_of_another_type(stage, dtype, window):
    assert_trains_as(DDP, stage, lambda: WithLayer(dtype), gradient_clip_val=0.5, accumulate_grad_batches=window)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("eps", [None, 1e-6], ids=["replicated", "by owner"])
def test_with_an_optimizer_that_steps_whole_tensors(stage, eps):
    optimizer = functools.partial(torch.optim.Adafactor, eps=(eps, 1e-3))
    assert_trains_as(DDP, stage, lambda: WithLayer(torch.float64, optimizer), settings_of(stage))


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.slow
def test_with_offload(stage):
    offload = {"optimizer": "cpu", "parameters": "cpu" if stage == 3 else "none"}
    assert_trains_as(DDP, stage, lambda: WithLayer(torch.complex64), settings_of(stage, offload=offload))


class WithMasters(WithLayer):
    """The oracle for a bf16 layer, which dszero steps in fp32."""

    def configure_optimizers(self):
        masters = {p: nn.Parameter(p.detach().float()) for p in self.parameters() if p.dtype == torch.bfloat16}
        groups = [{**group, "params": [masters.get(p, p) for p in group["params"]]} for group in self.groups()]
        self.masters = masters
        return torch.optim.AdamW(groups, lr=0.01, eps=1e-2)

    def on_before_optimizer_step(self, optimizer):
        for param, master in self.masters.items():
            master.grad, param.grad = None if param.grad is None else param.grad.float(), None

    def on_train_batch_end(self, *_):
        for param, master in self.masters.items():
            param.data.copy_(master)


@every_stage
def test_a_half_precision_layer_has_an_fp32_master(stage):
    actual = fit(stage, WithLayer(torch.bfloat16), batches=1, max_epochs=1)
    expected = fit(DDP, WithMasters(torch.bfloat16), batches=1, max_epochs=1)
    assert_close(tensors.read(actual.other.weight), expected.masters[expected.other.weight].data)
    assert_close(actual.hidden, expected.hidden)


@pytest.mark.parametrize("stage", [2, 3])
def test_their_optimizer_state_is_sharded(stage):
    shares = []

    def note(trainer, net, *_):
        shares.append(tensors.held(trainer.optimizers[0].state[net.other.weight]["exp_avg"]).numel())

    model = fit(stage, WithLayer(torch.complex64), callbacks=[hooks(on_train_batch_end=note)], max_epochs=1)
    assert 0 < shares[0] <= -(-model.other.weight.numel() // model.trainer.world_size)


@both_formats
@pytest.mark.parametrize("dtype", [torch.complex64, torch.float64], ids=str)
def test_they_resume_at_another_stage(dtype, format, tmp_path):
    save = hooks(on_train_epoch_end=lambda trainer, _: trainer.save_checkpoint(tmp_path / "saved.ckpt"))
    fit(3, WithLayer(dtype), {"checkpoint": {"format": format}}, callbacks=[save], max_epochs=1)
    assert_close(fit(2, WithLayer(dtype), ckpt_path=tmp_path / "saved.ckpt"), fit(DDP, WithLayer(dtype)))


class EvaluatingInDouble(Net):
    def on_validation_start(self):
        self.double()

    def validation_step(self, batch, batch_idx):
        assert self(batch[0]).dtype == torch.float64
        super().validation_step(batch, batch_idx)

    def on_validation_end(self):
        self.float()


@pytest.mark.parametrize("stage", [2, 3])
def test_a_cast_for_validation(stage):
    actual, expected = assert_trains_as(ALONE, stage, EvaluatingInDouble, settings_of(stage), validate=True)
    assert_close(actual.trainer.callback_metrics, expected.trainer.callback_metrics)
