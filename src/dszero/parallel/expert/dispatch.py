"""Sends tokens to the ranks of their experts and back, with the all-to-all of DeepSpeed's AutoEP."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from dszero.distributed.order import CollectiveOp, CollectiveOrder
from dszero.parallel.expert.plan import ExpertPlan
from dszero.state.gradients import once_differentiable
from dszero.zero.layouts.base import Layout

_FORWARD, _BACKWARD, _RETURN = "runs {}", "runs the backward of {}", "returns the gradients of {}"
_ADVICE = (
    "Under parallel.expert, every rank must run the same layers of experts in the same order, in the forward and the "
    "backward. Let no branch, loss or choice of `inputs` leave one out on some ranks, or run inside dszero.gathered."
)


class Dispatch(Protocol):
    """Of rows that are sorted by their experts. They arrive sorted by their ranks, and then by their experts."""

    arrived: Tensor
    arrivals: list[int]
    """How many rows come from each rank."""
    counts: Tensor
    """How many come from each rank for each of this one's experts."""

    def back(self, rows: Tensor) -> Tensor: ...


class TokenDispatcher:
    """Starts the trips of one run. A rank that comes to a trip alone would wait for ever, or get another's rows."""

    def __init__(self, plan: ExpertPlan, layout: Callable[[], Layout | None]) -> None:
        self._plan, self._layout, self._lockstep = plan, layout, CollectiveOrder()

    def dispatch(self, experts: nn.Module, counts: Tensor, rows: Tensor) -> Dispatch:
        """`counts` says how many of the `rows` go to each expert."""
        take_turn = functools.partial(self._take_turn, self._plan.layers[experts])
        take_turn(_FORWARD)
        return _Dispatch(counts, rows, self._plan.dims.group("ep"), take_turn)

    def _take_turn(self, name: str, doing: str) -> None:
        layout = self._layout()
        ((layout and layout.lockstep) or self._lockstep).pass_through(CollectiveOp(doing.format(name), _ADVICE))
        if layout and doing == _BACKWARD:
            layout.before_exchange()

    def end_step(self) -> None:
        if not ((layout := self._layout()) and layout.lockstep):
            self._lockstep.end_step()


class _Dispatch:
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
