"""Shards a weightless copy of the module, and its batch, as one rank would see them under the `parallel` setting."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from dszero.distributed.dims import ParallelDims
from dszero.errors import raise_problems
from dszero.parallel.expert.layers import sharded_forwards
from dszero.parallel.expert.plan import ExpertPlan
from dszero.parallel.sequence.decoder import decoders_in, sequence_problems
from dszero.parallel.tensor.plan import HEAD, ROW, TensorPlan
from dszero.state.spec import ParamSpec, Placement
from dszero.utils.modules import decoder_blocks

_ALL_REDUCES_PER_PAIR = 2 * 2
"""Traffic per column/row pair: one all-reduce in the forward and one in the backward, each sending its tensor twice."""
_ALL_TO_ALLS_PER_BLOCK = 8
"""One all-to-all each for queries, keys, values and the output, in both the forward and the backward."""
_ALL_TO_ALLS_PER_LAYER = 4


class Share:
    """Models rank 0's shard of the module, assuming that tokens are routed evenly to the experts."""

    def __init__(
        self, copy: nn.Module, dims: ParallelDims, make: Callable[[torch.Size, torch.dtype], Tensor], scope: ExitStack
    ) -> None:
        self.exchanges = 0
        """Communication volume per step, in multiples of a block's output size."""
        self.can_be_gathered = True
        self.experts: list[Tensor] = []
        self._dims = dims
        self._make = make
        self._routed: dict[nn.Module, int] = {}
        if dims.tp > 1:
            self._shard_layers(copy)
        if dims.ep > 1:
            self._shard_experts(copy, scope)
        if dims.sp > 1:
            raise_problems(sequence_problems(copy, dims))
            self.exchanges = _ALL_TO_ALLS_PER_BLOCK * sum(len(decoder_blocks(each) or ()) for each in decoders_in(copy))

    @property
    def routed(self) -> int:
        """Bytes of token dispatch traffic per step. It is valid only after a step has been traced."""
        return _ALL_TO_ALLS_PER_LAYER * sum(self._routed.values())

    def of_batch(self, batch: Any) -> Any:
        size = self._dims.sp
        return apply_to_collection(batch, Tensor, lambda each: each.chunk(size, 1)[0] if each.ndim > 1 else each)

    def _shard_layers(self, copy: nn.Module) -> None:
        plan = TensorPlan.of(copy, self._dims)
        size = self._dims.tp
        for head in (layer for layer, style in plan.styles.items() if style == HEAD):
            head.register_forward_hook(lambda _, __, output: torch.cat([output] * size, -1))
        self._keep_shards(copy, "tp", plan.placements())
        self.exchanges = _ALL_REDUCES_PER_PAIR * sum(style == ROW for style in plan.styles.values())

    def _shard_experts(self, copy: nn.Module, scope: ExitStack) -> None:
        plan = ExpertPlan.of(copy, self._dims)
        scope.enter_context(
            sharded_forwards(plan, lambda *dispatch: _EvenDispatch(self._dims.ep, self._routed, *dispatch))
        )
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


class _EvenDispatch:
    def __init__(
        self, ranks: int, routed: dict[nn.Module, int], experts: nn.Module, counts: Tensor, rows: Tensor
    ) -> None:
        self.arrived = rows.clone()
        self.receive_counts = [len(rows) // ranks] * ranks
        self.counts = counts.view(ranks, -1)
        routed[experts] = rows.nbytes

    def back(self, rows: Tensor) -> Tensor:
        return rows.clone()
