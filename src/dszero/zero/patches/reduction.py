"""Patches of how the engine reduces gradients and takes its step."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from dszero.distributed import gloo
from dszero.state.unguarded import runs_unguarded
from dszero.utils.patching import Changes, all_replaced, do_nothing, replaced, wrap_hooks
from dszero.zero.patches.registry import patch

LEFT_ON_PARAMETERS = {
    "_dp_group", "_hp_mapping", "_index_in_param_group", "get_full_hp_grad", "get_full_hp_param", "grad_accum",
    "load_hp_checkpoint_state", "param_idx_in_group", "set_full_hp_grad", "set_full_hp_param",
}  # fmt: skip


@patch
def external_backward_at_stage_0(engine: Any) -> Changes:
    """At stage 0, the engine refuses a backward that it did not start, such as that of the module's own hook."""
    yield replaced(engine, "_support_torch_style_backward", True)


@patch
def small_buckets_at_stage_0(engine: Any, elements: int) -> Changes:
    """At stage 0, the engine flattens up to 500 million gradient elements at once."""
    yield replaced(engine, "allreduce_gradients", functools.partial(engine.allreduce_gradients, bucket_size=elements))


@patch
def external_loss_scale(zero: Any) -> Changes:
    """ZeRO keeps gradients loss-scaled until its step, so hooks and clipping would see the wrong magnitude."""
    from deepspeed.runtime.fp16.loss_scaler import LossScaler

    yield all_replaced(zero, loss_scaler=LossScaler(scale=1.0), dynamic_loss_scale=False, check_grad_overflow=False)


@patch
def idle_gradient_hooks(zero: Any) -> Changes:
    """ZeRO's hooks consume gradients in every backward, even for a saliency map. The layout enables them as needed."""
    zero.unregister_grad_acc_post_hooks()
    wrap_hooks(zero._grad_acc_hooks, runs_unguarded)
    yield replaced(zero, "_coalesce_grad_reduction", True)


@patch
def reduction_in_place(zero: Any) -> Changes:
    """Stages 1 and 2 copy a bucket that is already flat in order to flatten it, and then copy it back."""
    yield replaced(zero, "allreduce_and_scatter", functools.partial(gloo.average_in_place, zero.allreduce_and_scatter))


@patch
def ordered_reduction(zero: Any, on_gradient: Callable[[Tensor, int], None]) -> Changes:
    """Stage 2 fills its buckets as gradients arrive, and so adds up unrelated ones if the ranks' orders differ."""
    yield replaced(zero, "process_gradients", on_gradient)


@patch
def picklable_parameters(params: Iterable[Tensor]) -> Changes:
    """Stages 1 and 2 put a process group on each parameter, which then cannot be pickled."""
    for param in params:
        yield replaced(param, "__getstate__", functools.partial(_users_attributes, vars(param)))


def _users_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name not in {*LEFT_ON_PARAMETERS, "__getstate__"}}


@patch
def stage_3_step_without_gradients(zero: Any) -> Changes:
    """Stage 3's step zero-fills, copies, checks and unscales gradients. Ours are already in `p.grad` by then."""
    names = ("_fill_missing_grad_partitions", "_prepare_fp32_grad_for_sub_group", "check_overflow")
    for name in (*names, "unscale_and_clip_grads"):
        yield replaced(zero, name, do_nothing)
    yield replaced(zero, "_get_norm_groups", lambda: [torch.zeros((), device="cpu")])
