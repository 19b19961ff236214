"""Sends tokens to the ranks of their experts and back, with the operators of DeepSpeed's AutoEP."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn

from dszero.engine.expert.plan import ExpertPlan
from dszero.engine.gradients import once_differentiable
from dszero.engine.lockstep import Lockstep

_ADVICE = (
    "Under parallel.expert, every rank must run the same layers of experts in the same order, in the forward and the "
    "backward. Let no branch or loss depend on the rank's batch there, or run inside dszero.gathered."
)


class Trip(Protocol):
    """Of rows that are sorted by their experts. They arrive sorted by their ranks, and then by their experts."""

    arrivals: list[int]
    """How many rows come from each rank."""
    counts: Tensor
    """How many come from each rank for each of this one's experts."""

    def out(self, rows: Tensor) -> Tensor: ...

    def back(self, rows: Tensor) -> Tensor: ...


class Exchange:
    """Starts the trips of one run. A rank that comes to a trip alone would wait for ever, or get another's rows."""

    def __init__(self, plan: ExpertPlan, checks_turns: bool, before_backward: Callable[[], None]) -> None:
        """Stage 3 checks the turns of all modules by itself."""
        self._mesh, self._before_backward = plan.mesh, before_backward
        self._events = {experts: 2 * number + 1 for number, experts in enumerate(plan.layers)}
        doings = [doing for name in plan.layers.values() for doing in (f"runs {name}", f"runs the backward of {name}")]
        self._lockstep = Lockstep(["ends its step", *doings], _ADVICE) if checks_turns else None

    def trip(self, experts: nn.Module, counts: Tensor, rows: int) -> Trip:
        """`counts` says how many of the `rows` go to each expert."""
        self._pass_through(self._events[experts])
        return _Trip(counts, self._mesh.across_pieces(), functools.partial(self._in_backward, experts))

    def end_step(self) -> None:
        self._pass_through(0)

    def _in_backward(self, experts: nn.Module, _: Tensor) -> None:
        self._pass_through(self._events[experts] + 1)
        self._before_backward()

    def _pass_through(self, event: int) -> None:
        if self._lockstep:
            self._lockstep.pass_through(event)


class _Trip:
    def __init__(self, counts: Tensor, group: Any, in_backward: Callable[[Tensor], None]) -> None:
        from deepspeed.module_inject.auto_ep_layer import _AllToAllV, compute_split_plan

        size = group.size()
        self._departures, self.arrivals, self.counts = compute_split_plan(
            counts, len(counts), size, len(counts) // size, group, num_tokens_per_expert=counts
        )
        self._send, self._in_backward = functools.partial(_AllToAllV.apply, group), in_backward

    def out(self, rows: Tensor) -> Tensor:
        return self._send(rows, self._departures, self.arrivals)

    def back(self, rows: Tensor) -> Tensor:
        returned = once_differentiable(self._send(rows, self.arrivals, self._departures), "parallel.expert")
        if returned.requires_grad:
            returned.register_hook(self._in_backward)
        return returned
