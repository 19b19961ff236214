"""Shards a weightless copy of the module as one rank would have it under the `parallel` setting."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dszero.distributed.dims import ParallelDims
from dszero.parallel.expert import layers as expert_layers
from dszero.parallel.expert.plan import ExpertPlan
from dszero.parallel.tensor import layers as tensor_layers
from dszero.parallel.tensor.logits import Source, sharded_logits
from dszero.parallel.tensor.plan import TensorPlan
from dszero.planning.tracing import count
from dszero.state.spec import ParamSpec, Placement
from dszero.utils.patching import all_replaced, do_nothing


class Share:
    """Runs the layers' real forwards on rank 0's shards, with collectives that only count their bytes."""

    def __init__(
        self, copy: nn.Module, dims: ParallelDims, make: Callable[[torch.Size, torch.dtype], Tensor], scope: ExitStack
    ) -> None:
        self.can_be_gathered = True
        self.experts: list[Tensor] = []
        self._dims = dims
        self._make = make
        if dims.tp > 1:
            self._shard_layers(copy, scope)
        if dims.ep > 1:
            self._shard_experts(copy, scope)

    def _shard_layers(self, copy: nn.Module, scope: ExitStack) -> None:
        plan = TensorPlan.of(copy, self._dims)
        self._keep_shards(copy, "tp", plan.placements())
        group: Any = SimpleNamespace(size=lambda: self._dims.tp, rank=lambda: 0)
        collectives = tensor_layers.Collectives(
            group,
            lambda input: _Sent.apply(input, "all_reduced", False, True),
            lambda partial: _Sent.apply(partial, "all_reduced", True, False),
            is_whole=lambda _: False,
        )
        as_logits = functools.partial(sharded_logits, source=lambda shard: Source(shard, shard.ndim - 1, group))
        scope.enter_context(all_replaced(dist, all_gather=_all_gather, all_reduce=do_nothing))
        scope.enter_context(tensor_layers.sharded_forwards(plan, collectives, as_logits))

    def _shard_experts(self, copy: nn.Module, scope: ExitStack) -> None:
        plan = ExpertPlan.of(copy, self._dims)
        scope.enter_context(expert_layers.sharded_forwards(plan, functools.partial(_EvenDispatch, self._dims.ep)))
        self.experts = self._keep_shards(copy, "ep", plan.placements())
        self.can_be_gathered = plan.can_be_gathered

    def _keep_shards(self, copy: nn.Module, axis: str, placements: dict[Tensor, Placement]) -> list[Tensor]:
        specs = {param: ParamSpec(param.shape, self._dims, {axis: each}) for param, each in placements.items()}
        shards = {
            param: nn.Parameter(self._make(spec.local_shape, param.dtype), param.requires_grad)
            for param, spec in specs.items()
            if spec.is_model_sharded
        }
        for owner in copy.modules():
            owner._parameters.update({name: shards[p] for name, p in owner._parameters.items() if p in shards})
        return list(shards.values())


def _all_gather(parts: list[Tensor], *_: Any, **__: Any) -> None:
    count("all_reduced", sum(each.nbytes for each in parts) // 2)


class _Sent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, kind: str, in_forward: bool, in_backward: bool) -> Tensor:
        ctx.count = functools.partial(count, kind, tensor.nbytes * in_backward)
        count(kind, tensor.nbytes * in_forward)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        ctx.count()
        return gradient, None, None, None


class _EvenDispatch:
    """Assumes that the router gives each rank equally many tokens."""

    def __init__(self, ranks: int, experts: nn.Module, counts: Tensor, rows: Tensor) -> None:
        self.arrived = self.back(rows)
        self.receive_counts = [len(rows) // ranks] * ranks
        self.counts = counts.view(ranks, -1)

    def back(self, rows: Tensor) -> Tensor:
        return _Sent.apply(rows, "routed", True, True).clone()
