"""Stage 0: every rank holds everything."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from dszero.config.resolve import bucket_size
from dszero.state.params import model_parallel
from dszero.state.params.zero3 import shape_of
from dszero.state.spec import split_of_piece
from dszero.zero.layouts.base import Layout, Shard


class Stage0Layout(Layout):
    partitions_state = False
    can_defer = True

    def __init__(self, engine: Any, params: Sequence[nn.Parameter]) -> None:
        super().__init__(engine, params)
        # At this stage alone the engine refuses a backward that it did not start, which the module's hook does.
        engine._support_torch_style_backward = True
        # It would flatten up to 500 million elements of gradient at once.
        bucket = bucket_size(sum(param.numel() for param in params))
        engine.allreduce_gradients = functools.partial(engine.allreduce_gradients, bucket_size=bucket)
        for param in params:
            master = param if param.dtype == torch.float32 else param.detach().float()
            if model_parallel.is_sharded(param):
                self.shards[param] = Shard(split_of_piece(param), shape_of(param), master.data.view(-1))
            else:
                self.shards[param] = Shard(None, param.shape, master)

    @override
    def members(self, stepped: Sequence[Tensor]) -> Sequence[Tensor]:
        return stepped

    @override
    def take_reduced(self, params: Collection[Tensor]) -> dict[Tensor, Tensor]:
        reduced = {param: param.grad for param in params if param.grad is not None}
        return {param: each.reshape(-1) if self.shards[param].split else each for param, each in reduced.items()}

    @override
    def follow_edits(self) -> None:
        # Listed anew, because `p.data = ...` gives a weight other storage.
        self.copies = [
            (shard.master, p.data.view(-1) if shard.split else p.data)
            for p, shard in self.shards.items()
            if p.dtype != torch.float32
        ]
        super().follow_edits()

    @override
    def step(self) -> None:
        super().step()
        for master, weight in self.copies:
            weight.copy_(master)
