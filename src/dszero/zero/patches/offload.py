"""Patches of ZeRO-Offload."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from dszero.utils.patching import Changes, all_replaced, do_nothing, replaced
from dszero.zero.patches.registry import patch


@patch
def no_offloaded_norms(zero: Any) -> Changes:
    """Under offload, stages 1 and 2 always compute a gradient norm, which forces a sync. We clip on the shards."""
    yield replaced(zero, "compute_grad_norm", False)
    names = ("set_norm_for_param_grad_in_gpu", "update_offload_overflow_tracker_for_param_grad")
    for name in (*names, "unscale_and_clip_grads", "reset_cpu_buffers"):
        yield replaced(zero, name, do_nothing)


@patch
def no_fp32_gradient_buffers(stage3: type) -> Changes:
    """Under offload, stage 3 allocates fp32 gradient buffers. Our gradients are in `p.grad`."""
    yield replaced(stage3, "initialize_optimizer_states", do_nothing)


@patch
def file_backed_state(
    stage3: Any, master: Callable[..., Tensor] | None, weights: Callable[[Any], None] | None
) -> Changes:
    """DeepSpeed's swappers only know the state of an optimizer that the engine steps, and hide it from checkpoints."""
    if master is not None:
        create = functools.partialmethod(stage3._create_fp32_partitions, create_offloaded_master=master)
        yield replaced(stage3, "_create_fp32_partitions", create)
    if weights is not None:
        yield replaced(stage3, "_create_param_groups_fp16_flat_cpu_memory", weights)


@patch
def own_sub_group_swapping(zero: Any, before: Callable[..., None], after: Callable[..., None]) -> Changes:
    """Around each sub-group's step, stage 3 copies gradients a second time and calls its own swapper."""
    yield replaced(zero, "_offload_grad_partition_at_boundary", do_nothing)
    yield all_replaced(zero, _prepare_sub_group=before, _release_sub_group=after)
