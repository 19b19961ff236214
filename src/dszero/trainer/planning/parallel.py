"""Turns a weightless copy of the module, and its batch, into one rank's share under the `parallel` setting."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from dszero.engine.blocks import decoder_blocks
from dszero.engine.cut import Cut
from dszero.engine.expert.layers import running_divided
from dszero.engine.expert.plan import ExpertPlan
from dszero.engine.mesh import Mesh
from dszero.engine.sequence.decoder import decoders_in, sequence_problems
from dszero.engine.tensor.plan import HEAD, ROW, Plan
from dszero.errors import raise_problems

_ALL_REDUCES_A_PAIR = 2 * 2
"""Column layers and their row layer have one in the forward and one in the backward. Each sends its tensor twice."""
_ALL_TO_ALLS_A_BLOCK = 8
"""Queries, keys, values and the result, in the forward and the backward."""
_TRIPS_A_LAYER = 4


class Share:
    """Of the first rank. Its experts are taken to get their fair part of the tokens."""

    def __init__(
        self, copy: nn.Module, mesh: Mesh, make: Callable[[torch.Size, torch.dtype], Tensor], scope: ExitStack
    ) -> None:
        self.exchanges, self.can_be_gathered = 0, True
        """How many times a step sends as much as a block's output."""
        self.experts: list[Tensor] = []
        self._mesh, self._make, self._routed = mesh, make, dict[nn.Module, int]()
        if mesh.tensor > 1:
            self._divide_layers(copy)
        if mesh.expert > 1:
            self._divide_experts(copy, scope)
        if mesh.sequence > 1:
            raise_problems(sequence_problems(copy, mesh))
            self.exchanges = _ALL_TO_ALLS_A_BLOCK * sum(len(decoder_blocks(each) or ()) for each in decoders_in(copy))

    @property
    def routed(self) -> int:
        """Once a step has been traced."""
        return _TRIPS_A_LAYER * sum(self._routed.values())

    def of_batch(self, batch: Any) -> Any:
        size = self._mesh.sequence
        return apply_to_collection(batch, Tensor, lambda each: each.chunk(size, 1)[0] if each.ndim > 1 else each)

    def _divide_layers(self, copy: nn.Module) -> None:
        plan, size = Plan.of(copy, self._mesh), self._mesh.tensor
        for head in (layer for layer, style in plan.styles.items() if style == HEAD):
            head.register_forward_hook(lambda _, __, output: torch.cat([output] * size, -1))
        self._keep_pieces(copy, plan.cuts())
        self.exchanges = _ALL_REDUCES_A_PAIR * sum(style == ROW for style in plan.styles.values())

    def _divide_experts(self, copy: nn.Module, scope: ExitStack) -> None:
        plan = ExpertPlan.of(copy, self._mesh)
        scope.enter_context(running_divided(plan, lambda *trip: _EvenTrip(self._mesh.expert, self._routed, *trip)))
        self.experts, self.can_be_gathered = self._keep_pieces(copy, plan.cuts()), plan.can_be_gathered

    def _keep_pieces(self, copy: nn.Module, cuts: dict[Tensor, Cut]) -> list[Tensor]:
        pieces = {
            param: nn.Parameter(self._make(cut.piece_shape, param.dtype), param.requires_grad)
            for param, cut in cuts.items()
            if cut.divides
        }
        for owner in copy.modules():
            owner._parameters.update({name: pieces[p] for name, p in owner._parameters.items() if p in pieces})
        return list(pieces.values())


class _EvenTrip:
    def __init__(
        self, ranks: int, routed: dict[nn.Module, int], experts: nn.Module, counts: Tensor, rows: Tensor
    ) -> None:
        self.arrived, self.arrivals, self.counts = rows.clone(), [len(rows) // ranks] * ranks, counts.view(ranks, -1)
        routed[experts] = rows.nbytes

    def back(self, rows: Tensor) -> Tensor:
        return rows.clone()
