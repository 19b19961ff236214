"""Sends tokens to the ranks of their experts and back, with the all-to-all of DeepSpeed's AutoEP."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from dszero.engine.expert.plan import ExpertPlan
from dszero.engine.gradients import once_differentiable
from dszero.engine.lockstep import Lockstep

_TURNS = _FORWARD, _BACKWARD, _RETURN = "runs {}", "runs the backward of {}", "returns the gradients of {}"
_ADVICE = (
    "Under parallel.expert, every rank must run the same layers of experts in the same order, in the forward and the "
    "backward. Let no branch or loss depend on the rank's batch there, or run inside dszero.gathered."
)


class Trip(Protocol):
    """Of rows that are sorted by their experts. They arrive sorted by their ranks, and then by their experts."""

    arrived: Tensor
    arrivals: list[int]
    """How many rows come from each rank."""
    counts: Tensor
    """How many come from each rank for each of this one's experts."""

    def back(self, rows: Tensor) -> Tensor: ...


class Exchange:
    """Starts the trips of one run. A rank that comes to a trip alone would wait for ever, or get another's rows."""

    def __init__(self, plan: ExpertPlan, checks_turns: bool, before_backward: Callable[[], None]) -> None:
        """Stage 3 checks the turns of all modules by itself."""
        self._mesh, self._before_backward = plan.mesh, before_backward
        self._names = plan.layers
        doings = ["ends its step", *(turn.format(name) for name in plan.layers.values() for turn in _TURNS)]
        self._events = {doing: number for number, doing in enumerate(doings)}
        self._lockstep = Lockstep(doings, _ADVICE) if checks_turns else None

    def trip(self, experts: nn.Module, counts: Tensor, rows: Tensor) -> Trip:
        """`counts` says how many of the `rows` go to each expert."""

        def take_turn(turn: str) -> None:
            self._pass_through(self._events[turn.format(self._names[experts])])
            if turn == _BACKWARD:
                self._before_backward()

        take_turn(_FORWARD)
        return _Trip(counts, rows, self._mesh.across_pieces(), take_turn)

    def end_step(self) -> None:
        self._pass_through(0)

    def _pass_through(self, event: int) -> None:
        if self._lockstep:
            self._lockstep.pass_through(event)


class _Trip:
    def __init__(self, counts: Tensor, rows: Tensor, group: Any, take_turn: Callable[[str], None]) -> None:
        self._group, self._take_turn = group, take_turn
        told = F.pad(counts.view(group.size(), -1), (0, 1), value=int(rows.requires_grad))
        dist.all_to_all_single(heard := torch.empty_like(told), told, group=group)
        self.counts = heard[:, :-1]
        totals = torch.stack([told[:, :-1].sum(1), self.counts.sum(1), heard[:, -1]])
        self._departures, self.arrivals, need_gradients = totals.tolist()
        if any(need_gradients) and not rows.requires_grad:  # Sending those back takes every rank.
            rows = rows.detach().requires_grad_()
        self.arrived = self._send(rows, self._departures, self.arrivals, _RETURN)

    def back(self, rows: Tensor) -> Tensor:
        return once_differentiable(self._send(rows, self.arrivals, self._departures, _BACKWARD), "parallel.expert")

    def _send(self, rows: Tensor, sent: list[int], received: list[int], turn_in_backward: str) -> Tensor:
        from deepspeed.module_inject.auto_ep_layer import _AllToAllV

        result, take_turn = _AllToAllV.apply(self._group, rows, sent, received), self._take_turn
        if result.requires_grad:
            result.register_hook(lambda _: take_turn(turn_in_backward))
        return result
