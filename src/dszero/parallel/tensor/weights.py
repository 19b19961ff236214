"""All-gathers a tensor-parallel weight that a step uses outside its layer, as a fused loss or a weight penalty does."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dszero.parallel.tensor.plan import TensorPlan
from dszero.state.params import model_parallel
from dszero.state.params.record import record_of, shape_of
from dszero.state.sharded_tensor import from_chunks, local_shard
from dszero.state.unguarded import runs_unguarded
from dszero.state.view import ShardView
from dszero.utils.patching import Changes, replaced, reversible


@reversible
def gathered_in_steps(plan: TensorPlan, view: ShardView) -> Changes:
    for param in {param for layer in plan.layers for param in layer.parameters(recurse=False)}:
        if model_parallel.is_sharded(param):
            yield replaced(record_of(param), "gather_in_step", functools.partial(_in_step, view))


def _in_step(view: ShardView, param: Tensor, is_needed: bool) -> Tensor | None:
    """A pipeline always needs it, since the all-gather of a `ShardedTensor` would wait for the other stages."""
    if not (view.in_micro_batch or (is_needed and (view.in_step or torch._C._current_graph_task_id() >= 0))):
        return None
    on_use = record_of(param).on_use
    shard = on_use(param) if on_use else param
    return whole(param) if shard is param else shard


@runs_unguarded
def whole(param: Tensor) -> Tensor:
    """Only the tensor-parallel group takes part. Its ranks compute the same gradient, so each keeps its own part."""
    return _AllGather.apply(param) if model_parallel.is_sharded(param) else param


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, param: Tensor) -> Tensor:
        ctx.spec = spec = record_of(param).spec
        own = param.data.contiguous()
        dist.all_gather(chunks := [torch.empty_like(own) for _ in range(spec.dims.tp)], own, spec.dims.group("tp"))
        return from_chunks(torch.stack(chunks).view(shape_of(param)), spec.without_zero)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return local_shard(gradient, ctx.spec.without_zero).view(ctx.spec.local_shape)
