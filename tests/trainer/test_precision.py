"""Precision means what it means in Lightning."""

import copy

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

import dszero
from tests.support.training import DDP, Net, assert_close, device, every_stage, fit, hooks, loader

pytestmark = [pytest.mark.ranks]
TORCHS_LINEAR = {"deepspeed": {"zero_optimization": {"memory_efficient_linear": False}}}
"""Under autocast, stage 3's own `linear` rounds unlike torch's, which is a listed difference from DDP."""


def mixed_fp16(**scaler):
    """On the CPU, Lightning turns the flag "16-mixed" into bf16, but takes the plugin."""
    return {"plugins": [MixedPrecision("16-mixed", device().type, torch.amp.GradScaler(device().type, **scaler))]}


class Watching(Net):
    def training_step(self, batch, batch_idx):
        tokens, targets, number = batch
        self.seen = (number[0].item(), number.dtype, self.hidden.weight.dtype, self(tokens).dtype)
        return self.loss((tokens, targets))


@every_stage
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_keeps_fp32_weights_and_inputs_and_runs_under_autocast(stage, precision):
    data = DataLoader([(token, token + 1, torch.tensor(1001.0)) for token in range(24)], 4)
    flags = mixed_fp16 if precision == "16-mixed" else lambda: {"precision": precision}
    # Two steps: later, a last-bit difference in a weight can tip a rounding to half precision.
    actual, expected = (fit(each, Watching(), data=data, max_steps=2, **flags()) for each in (stage, DDP))
    assert actual.seen == (
        1001.0,
        torch.float32,
        torch.float32,
        torch.half if precision == "16-mixed" else torch.bfloat16,
    )
    if stage == 3:
        actual = fit(stage, Watching(), TORCHS_LINEAR, data=data, max_steps=2, **flags())
    assert_close(actual, expected)


class Overflowing(Net):
    """Its second step overflows on the last rank alone."""

    def training_step(self, batch, batch_idx):
        spoilt = self.global_step == 1 and self.global_rank == dist.get_world_size() - 1
        return self.loss(batch) * (torch.inf if spoilt else 1)


@every_stage
def test_16_mixed_skips_an_overflow_and_clips_the_unscaled_norm(stage):
    flags = {"max_steps": 3, "gradient_clip_val": 0.1}
    actual, expected = (fit(s, Overflowing(), **mixed_fp16(init_scale=1024), **flags) for s in (stage, DDP))
    assert_close(actual, expected)
    assert actual.trainer.strategy.loss_scale == expected.trainer.precision_plugin.scaler.get_scale() == 512


def train_with_master_weights(dtype, scale, clip, steps):
    """The oracle, in plain torch: half-precision weights, which fp32 copies are rounded to after each step."""
    model = Net().to(device(), dtype)
    masters = copy.deepcopy(model).float()
    optimizer = masters.configure_optimizers()
    for batch in list(loader(DDP))[:steps]:
        model.zero_grad()
        (model.loss([part.to(device()) for part in batch]) * scale).backward()
        for weight, master in zip(model.parameters(), masters.parameters(), strict=True):
            if weight.grad is not None:
                dist.all_reduce(weight.grad.div_(dist.get_world_size()))
                master.grad = weight.grad.float() / scale
        torch.nn.utils.clip_grad_norm_(masters.parameters(), clip)
        optimizer.step()
        model.load_state_dict(masters.state_dict())
    return masters


@every_stage
@pytest.mark.parametrize(
    ("precision", "dtype", "scale"), [("bf16-true", torch.bfloat16, 1), ("16-true", torch.half, 256)]
)
def test_true_half_precision_steps_fp32_masters(stage, precision, dtype, scale):
    masters = {}

    def read(_, module):
        masters.update({name: dszero.tensors.read(param) for name, param in module.named_parameters()})

    config = {"fp16": {"initial_scale_power": 8}} if scale > 1 else {}
    clip = 0.1 if scale > 1 else 1e9
    flags = {"precision": precision, "max_steps": 2, "gradient_clip_val": clip, "callbacks": [hooks(on_train_end=read)]}
    model = fit(stage, None, {"deepspeed": config}, **flags)
    assert_close(masters, dict(train_with_master_weights(dtype, scale, clip, 2).named_parameters()))
    assert_close(dict(model.named_parameters()), {name: master.to(dtype) for name, master in masters.items()}, 0)
    assert not torch.equal(masters["embed.weight"].cpu(), model.embed.weight.float())


@every_stage
def test_16_true_skips_an_overflow_and_lowers_the_scale(stage):
    weights = []
    note = hooks(on_train_batch_end=lambda _, module, *__: weights.append(dszero.tensors.read(module.hidden.weight)))
    config = {"fp16": {"initial_scale_power": 8, "hysteresis": 1}}
    model = fit(stage, Overflowing(), {"deepspeed": config}, precision="16-true", max_steps=3, callbacks=[note])
    assert torch.equal(weights[0], weights[1])
    assert weights[2].isfinite().all() and not torch.equal(weights[1], weights[2])
    assert model.trainer.strategy.loss_scale == 128


def test_16_true_stops_when_no_scale_helps():
    config = {"fp16": {"initial_scale_power": 0, "hysteresis": 1}}
    with pytest.raises(dszero.NonFiniteError, match="smallest loss scale"):
        fit(2, Overflowing(), {"deepspeed": config}, precision="16-true")


class Summing(Net):
    """Each batch adds a gradient that is lost when it is added to the first one in bf16."""

    def training_step(self, batch, batch_idx):
        return self.temperature.float() * (1024 if batch_idx == 0 else 1) * self.trainer.accumulate_grad_batches


@every_stage
def test_gradients_can_accumulate_in_fp32(stage):
    seen = []
    note = hooks(
        on_before_optimizer_step=lambda _, m, __: seen.append(dszero.tensors.read(m.temperature, "grad").item())
    )
    for config in ({}, {"data_types": {"grad_accum_dtype": "fp32"}}):
        flags = {"precision": "bf16-true", "max_steps": 1, "accumulate_grad_batches": 2, "callbacks": [note]}
        fit(stage, Summing(), {"deepspeed": config}, **flags)
    assert seen == [1024, 1025]


class TwoTypes(Net):
    def __init__(self, frozen, trained):
        super().__init__()
        self.to(trained).frozen.to(frozen)
        self.frozen.register_forward_pre_hook(lambda _, inputs: inputs[0].to(frozen))
        self.frozen.register_forward_hook(lambda _, __, output: output.to(trained))


@every_stage
def test_frozen_weights_keep_a_type_of_their_own(stage):
    assert_close(*(fit(each, TwoTypes(torch.bfloat16, torch.float32), max_steps=2) for each in (stage, DDP)))
    assert_close(
        fit(stage, TwoTypes(torch.float32, torch.bfloat16)).frozen, TwoTypes(torch.float32, torch.bfloat16).frozen, 0
    )
