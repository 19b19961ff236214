"""Layout for pipeline parallelism. Each pipeline stage holds some of the weights, under ZeRO stage 0 or 1."""

from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from typing_extensions import override

from dszero.distributed import ranks
from dszero.state.flat_shard import FlatShardSpec
from dszero.state.masters import MasterShard
from dszero.state.params import pipeline_stage
from dszero.state.params.record import record_of, shape_of
from dszero.utils.patching import drop_attributes
from dszero.zero.layouts.base import Layout, StateOf


class PipelineLayout(Layout):
    """Extends one stage's layout to the full model. This rank's shard of another stage's parameter is empty.

    For a weight tied across stages, only the first of them has optimizer state. The others reduce their gradients to it
    and receive the updated weight by broadcast, which costs as much traffic as an all-reduce.
    """

    can_defer = True

    def __init__(self, inner: Layout, params: Sequence[nn.Parameter], state_device: torch.device) -> None:
        super().__init__(inner.engine, params, dims := inner.dims)
        self.inner = inner
        self._state_device = state_device
        self._unstepped: list[Tensor] = []
        self.reuses_gradient_memory = inner.reuses_gradient_memory
        self.overwrites_gradients = inner.overwrites_gradients
        self.patches = inner.patches
        own = {index: inner.shards[param].split for index, param in enumerate(params) if param in inner.shards}
        splits = {index: split for each in ranks.all_gather_object(own) for index, split in each.items()}
        for index, param in enumerate(params):
            self.shards[param] = self._shard(param, splits[index] or pipeline_stage.sharded_weight(param).split)
        tied = {param: record_of(param).spec.stages for param in params if len(record_of(param).spec.stages) > 1}
        groups = {param: dims.group_of_stages(stages) for param, stages in tied.items()}
        self._ties: dict[Tensor, dist.ProcessGroup] = {
            p: group for p, group in groups.items() if pipeline_stage.is_local(p)
        }

    def _shard(self, param: Tensor, split: FlatShardSpec) -> MasterShard:
        own = self.inner.shards.get(param)
        master = own.master.data.view(-1) if own else torch.empty(0, dtype=torch.float32, device=self._state_device)
        return MasterShard(split, shape_of(param), master)

    def _owner(self, param: Tensor) -> int:
        return self.dims.rank_of_stage(record_of(param).spec.stages[0])

    @override
    def members(self, stepped: Sequence[Tensor]) -> Sequence[Tensor]:
        """All go with the engine's first group, since stages differ in their groups and must step together."""
        members = self._unstepped
        self._unstepped = []
        return members

    @override
    def before_backward(self, held: dict[Tensor, Tensor]) -> Collection[Tensor]:
        return self.inner.before_backward(held)

    @override
    def before_reduction(self, used: Sequence[Tensor], alike: bool) -> None:
        for param in filter(self._ties.__contains__, used):
            gradient = torch.zeros_like(param) if param.grad is None else param.grad.contiguous()
            dist.reduce(gradient, self._owner(param), group=self._ties[param])
            param.grad = gradient if pipeline_stage.is_owned(param) else None
        self.inner.before_reduction([param for param in used if param in self.inner.shards], alike)

    @override
    def include(self, param: Tensor) -> None:
        if param in self.inner.shards:
            self.inner.include(param)

    @override
    def take_reduced(self, params: Collection[Tensor]) -> dict[Tensor, Tensor]:
        own = self.inner.take_reduced([param for param in params if param in self.inner.shards])
        return {param: own[param].reshape(-1) if param in own else self._no_gradient(param) for param in params}

    def _no_gradient(self, param: Tensor) -> Tensor:
        """Returns an empty shard with the dtype of the others. Offloaded gradients are in fp32."""
        dtype = torch.float32 if self.overwrites_gradients else param.dtype
        return torch.empty(0, dtype=dtype, device=self._state_device)

    @override
    def follow_edits(self) -> None:
        self.inner.follow_edits()
        for param, own in self.inner.shards.items():
            if own.master is param and param in self.shards:  # `p.data = ...` may have given it other storage.
                param.data = param.data.contiguous()
                self.shards[param].master.data = param.data.view(-1)

    @override
    def step(self, state_of: StateOf) -> None:
        self._unstepped = list(self.shards)
        self.inner.step(state_of)
        for param, group in self._ties.items():
            param.data = param.data.contiguous()
            dist.broadcast(param.data, self._owner(param), group)

    @override
    def after_destroy(self) -> None:
        self.inner.after_destroy()
        for param in self.inner.shards:
            drop_attributes(param, {"ds_pipe_replicated"})
