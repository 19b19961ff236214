"""Layout for ZeRO stage 0, which partitions nothing."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from dszero.config.resolve import bucket_size
from dszero.distributed import ranks
from dszero.distributed.dims import ParallelDims
from dszero.state.masters import MasterShard
from dszero.state.params import model_parallel
from dszero.state.params.record import record_of, shape_of
from dszero.zero.layouts.base import Layout, StateOf
from dszero.zero.patches import reduction


class Stage0Layout(Layout):
    can_defer = True

    def __init__(self, engine: Any, params: Sequence[nn.Parameter], dims: ParallelDims) -> None:
        super().__init__(engine, params, dims)
        bucket = bucket_size(sum(param.numel() for param in params), stage=0)
        self.patches.enter_context(reduction.external_backward_at_stage_0(engine))
        self.patches.enter_context(reduction.small_buckets_at_stage_0(engine, bucket))
        for param in params:
            master = param if param.dtype == torch.float32 else param.detach().float()
            if model_parallel.is_sharded(param):
                self.shards[param] = MasterShard(
                    record_of(param).spec.without_zero, shape_of(param), master.data.view(-1)
                )
            else:
                self.shards[param] = MasterShard(None, param.shape, master)

    @override
    def members(self, stepped: Sequence[Tensor]) -> Sequence[Tensor]:
        return stepped

    @override
    def take_reduced(self, params: Collection[Tensor]) -> dict[Tensor, Tensor]:
        reduced = {param: param.grad for param in params if param.grad is not None}
        if ranks.world_size() > 1:  # After `create_graph=True`, the graph is still that of this rank's own gradient.
            reduced = {param: each.detach() if each.requires_grad else each for param, each in reduced.items()}
        return {param: each.reshape(-1) if self.shards[param].split else each for param, each in reduced.items()}

    @override
    def follow_edits(self) -> None:
        # Rebuilt on each call, because `p.data = ...` gives a weight new storage.
        self.copies = [
            (shard.master, p.data.view(-1) if shard.split else p.data)
            for p, shard in self.shards.items()
            if p.dtype != torch.float32
        ]
        super().follow_edits()

    @override
    def step(self, state_of: StateOf) -> None:
        super().step(state_of)
        for master, weight in self.copies:
            weight.copy_(master)
