"""DeepSpeed's own code sees a stage-3 parameter as it is stored, also where the user's code calls it."""

import pytest
import torch

import dszero
from tests.support.pipelines import Stack
from tests.support.training import DDP, assert_trains_as, fit, hooks

PREFETCHING = {
    "stage3_allgather_sequential": False,  # As on CUDA.
    "stage3_param_persistence_threshold": 0,
    "stage3_max_reuse_distance": 0,
    "stage3_prefetch_bucket_size": 10**6,
    "stage3_max_live_parameters": 10**7,
}


class Skipping(Stack):
    """The fourth step returns early, and leaves prefetches in flight."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        if batch_idx == 3:
            return
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


@pytest.mark.ranks(2)
def test_a_step_may_leave_prefetches_in_flight():
    in_flight = []

    def note(_, module, *__):
        in_flight.extend(p for p in module.parameters() if "INFLIGHT" in str(getattr(p, "ds_status", "")))

    settings = {"deepspeed": {"zero_optimization": PREFETCHING}}
    assert_trains_as(DDP, 3, Skipping, settings, lambda: [hooks(on_train_batch_end=note)], batches=6, max_epochs=1)
    assert in_flight


@pytest.mark.ranks(2)
def test_deepspeeds_own_functions_read_and_write_weights():
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param

    def edit(trainer, module):
        weight = module.embed.weight
        expected = dszero.tensors.read(weight) * 2
        with deepspeed.zero.GatheredParameters([weight, module.hidden.weight], modifier_rank=0):
            weight.data.mul_(2)
        trainer.strategy.engine.empty_partition_cache()
        torch.testing.assert_close(dszero.tensors.read(weight), expected)
        torch.testing.assert_close(safe_get_full_fp32_param(weight), expected)
        edits.append(weight)

    edits = []
    fit(3, callbacks=[hooks(on_train_epoch_end=edit)])
    assert len(edits) == 2
