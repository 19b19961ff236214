"""Makes `optimizer.step()` step the shards, whoever calls it."""

import functools
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from dszero.state.gradients import parameters_of
from dszero.state.view import ShardView, view_of
from dszero.zero.engine import engine_of
from dszero.zero.optim.elementwise import step_elementwise
from dszero.zero.optim.replicated import step_replicated


def attach_optimizers(view: ShardView, optimizers: Sequence[Optimizer]) -> None:
    view.optimizers = optimizers
    for optimizer in optimizers:
        _route_step(optimizer)


def _route_step(optimizer: Optimizer) -> None:
    """Wraps the optimizer's `step`, as an LR scheduler does. The wrapper has no effect while no engine is running."""
    original = optimizer.step
    if getattr(original, "routed_by_dszero", False):
        return

    @functools.wraps(original)
    def step(self: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        engine = engine_of(next(filter(None, map(view_of, parameters_of(self))), None))
        if engine is None or not engine.shards:
            return original(closure=closure, **kwargs)
        way = step_elementwise if engine.view.is_elementwise(self) else step_replicated
        return way(engine, self, original, closure, kwargs)

    step.routed_by_dszero = True  # type: ignore[attr-defined]
    optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]
