"""Code that was written for Lightning's DeepSpeed strategy, against its plain torch equivalent under DDP."""

import functools

import pytest
import torch
import torch.nn.functional as F

from dszero.zero.native import load_op
from tests.support.training import DDP, Net, assert_close, both_formats, device, every_stage, fit
from tests.trainer.test_unusual_steps import ALL_PARTITIONED

pytestmark = [pytest.mark.ranks]
OFFLOADED = {"offload": {"optimizer": "cpu"}}


class WithDeepSpeedsAdam(Net):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def configure_optimizers(self):
        import deepspeed

        return getattr(deepspeed.ops.adam, self.name)(self.groups(), lr=0.01, eps=1e-2)


@pytest.mark.slow
@pytest.mark.real_device
@both_formats
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize(
    ("name", "settings"), [("FusedAdam", {}), ("FusedAdam", OFFLOADED), ("DeepSpeedCPUAdam", OFFLOADED)]
)
def test_deepspeeds_adam_trains_and_resumes_as_adamw(name, settings, stage, format, tmp_path):
    load_op("FusedAdamBuilder" if name == "FusedAdam" else "CPUAdamBuilder", device())
    settings = {**settings, "checkpoint": {"format": format}}
    fit(stage, WithDeepSpeedsAdam(name), settings, max_epochs=1).trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert_close(fit(stage, WithDeepSpeedsAdam(name), settings, ckpt_path=tmp_path / "a.ckpt"), fit(DDP))


class Recomputing(Net):
    def __init__(self, entry):
        super().__init__()
        self.entry = entry

    def forward(self, tokens):
        import deepspeed

        def block(features):
            return self.back(F.dropout(self.frozen(torch.tanh(self.norm(self.hidden(features)))), 0.2))

        run = functools.partial(getattr(deepspeed.checkpointing, self.entry), block) if self.entry else block
        return self.head(run(run(self.embed(tokens)))) * self.temperature


@every_stage
@pytest.mark.parametrize("entry", ["checkpoint", "non_reentrant_checkpoint"])
def test_deepspeeds_activation_checkpointing(stage, entry):
    settings = ALL_PARTITIONED if stage == 3 else None
    actual = fit(stage, Recomputing(entry), settings, accumulate_grad_batches=2)
    assert_close(actual, fit(DDP, Recomputing(None), accumulate_grad_batches=2))
