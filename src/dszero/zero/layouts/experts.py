"""Layout for experts that are separate modules. Each rank holds some of them, under ZeRO stage 0, 1 or 2."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, nn
from typing_extensions import override

from dszero.distributed.dims import ParallelDims
from dszero.state.masters import MasterShard
from dszero.state.params.record import record_of
from dszero.utils.modules import is_deepspeed_experts
from dszero.zero.layouts.base import Layout, StateOf
from dszero.zero.patches.experts import is_expert


def counterparts(module: nn.Module, dims: ParallelDims) -> dict[Tensor, Tensor]:
    """Maps each expert weight to its counterpart: the weight at the same position among this rank's local experts."""
    found: dict[Tensor, Tensor] = {}
    layer: Any
    for layer in filter(is_deepspeed_experts, module.modules()):
        experts = [list(expert.parameters()) for expert in layer.deepspeed_experts]
        if any(map(is_expert, layer.parameters())):
            count = len(experts) // dims.ep
            for index, weights in enumerate(experts):
                found |= zip(weights, experts[dims.index("ep") * count + index % count], strict=True)
    return found


class ExpertLayout(Layout):
    """Extends a layout to all experts. The engine sees the local counterpart of each remote expert weight, even if
    that counterpart is frozen or unused, so that all ranks fill their buckets identically."""

    def __init__(self, inner: Layout, params: Sequence[nn.Parameter], counterparts: dict[Tensor, Tensor]) -> None:
        super().__init__(inner.engine, params, inner.dims)
        self.inner = inner
        self._counterparts = counterparts
        self.can_defer = inner.can_defer
        self.reuses_gradient_memory = inner.reuses_gradient_memory
        self.overwrites_gradients = inner.overwrites_gradients
        self.patches = inner.patches
        self._in_place_of: dict[Tensor, list[Tensor]] = {own: [] for own in inner.shards}
        for param in params:
            self._in_place_of[own := self._own(param)].append(param)
            self.shards[param] = inner.shards[own] if own is param else _elsewhere(param, inner.shards[own])

    @override
    def members(self, stepped: Sequence[Tensor]) -> Sequence[Tensor]:
        return [param for own in self.inner.members(stepped) for param in self._in_place_of[own]]

    @override
    def before_backward(self, held: dict[Tensor, Tensor]) -> Collection[Tensor]:
        return self.inner.before_backward(held)

    @override
    def before_token_dispatch(self) -> None:
        self.inner.before_token_dispatch()

    @override
    def after_backward(self) -> None:
        self.inner.after_backward()

    @override
    def before_reduction(self, used: Sequence[Tensor], alike: bool) -> None:
        self.inner.before_reduction(used, alike)
        for own in dict.fromkeys(map(self._own, used)):
            self.inner.include(own)

    @override
    def include(self, param: Tensor) -> None:
        """Does nothing, because `before_reduction` has already included each counterpart once."""

    @override
    def take_reduced(self, params: Collection[Tensor]) -> dict[Tensor, Tensor]:
        own = self.inner.take_reduced(set(map(self._own, params)))
        for frozen in self.inner.shards.keys() - self.shards.keys():
            frozen.grad = None
        return {param: own[param] if param in own else own[self._own(param)].new_empty(0) for param in params}

    def _own(self, param: Tensor) -> Tensor:
        return self._counterparts.get(param, param)

    @override
    def follow_edits(self) -> None:
        self.inner.follow_edits()

    @override
    def step(self, state_of: StateOf) -> None:
        self.inner.step(state_of)

    @override
    def after_destroy(self) -> None:
        self.inner.after_destroy()


def _elsewhere(param: Any, like: MasterShard) -> MasterShard:
    assert like.split is not None
    split = dataclasses.replace(like.split, owner=record_of(param).spec.without_zero.owner)
    return MasterShard(split, like.shape, like.master.new_empty(0))
