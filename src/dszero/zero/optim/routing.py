"""Makes `optimizer.step()` step the shards, whoever calls it."""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from dszero.state.gradients import parameters_of
from dszero.state.optim.sharding import with_inner
from dszero.state.view import ShardView, view_of
from dszero.zero.engine import engine_of
from dszero.zero.optim.by_owner import step_by_owner
from dszero.zero.optim.elementwise import step_elementwise
from dszero.zero.optim.replicated import step_replicated
from dszero.zero.optim.switching import SWITCHES, switch

_ROUTED = "routed_by_dszero"
_stepping: list[Optimizer] = []
"""The optimizers whose step is running, and so already serves those that they wrap."""


def attach_optimizers(view: ShardView, optimizers: Sequence[Optimizer]) -> None:
    view.optimizers = optimizers
    for optimizer in optimizers:
        _route_step(optimizer, optimizer)
    for optimizer in optimizers:
        for each in with_inner(optimizer):
            _route_step(each, optimizer)
            for name in SWITCHES:
                _route_switch(type(each), name)


def _view_of(optimizer: Optimizer) -> ShardView | None:
    """Returns the view of the optimizer's parameters, unless they are already prepared for the optimizer's code."""
    view = next(filter(None, map(view_of, parameters_of(optimizer))), None)
    return None if view is None or view.in_optimizer else view


def _route_step(optimizer: Optimizer, outer: Optimizer) -> None:
    """Wraps the optimizer's `step`, as an LR scheduler does. The wrapper has no effect while no engine is running.

    An inner optimizer that is stepped by itself, as in SAM's `second_step`, goes the way of `outer`, which wraps it.
    """
    original = optimizer.step
    if getattr(original, _ROUTED, False):
        return

    @functools.wraps(original)
    def step(self: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        engine = engine_of(_view_of(outer))
        if engine is None or not engine.shards or (self is not outer and outer in _stepping):
            return original(closure=closure, **kwargs) if closure else original(**kwargs)
        way = engine.view.sharding_of(outer).way
        if way == "tensor" and not any(shard.split for shard in engine.shards.values()):  # Stage 0 has no owners.
            way = "replicated"
        _stepping.append(outer)
        try:
            if way == "tensor":
                return step_by_owner(engine, outer, self, original, closure, kwargs)
            if way == "elementwise":
                return step_elementwise(engine, outer, original, closure, kwargs)
            return step_replicated(engine, outer, original, closure, kwargs)
        finally:
            _stepping.pop()

    setattr(step, _ROUTED, True)
    optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]


def _route_switch(kind: type, name: str) -> None:
    """Wraps the method in the class, as torch wraps `step`, because Lightning's wrappers inherit it from there."""
    original = getattr(kind, name, None)
    if not inspect.isfunction(original) or getattr(original, _ROUTED, False):
        return

    @functools.wraps(original)
    def method(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, self, *args, **kwargs)
        view = _view_of(self)
        return call() if view is None else switch(view, self, call)

    setattr(method, _ROUTED, True)
    setattr(kind, name, method)
