"""Makes `optimizer.step()` step the shards, whoever calls it."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from dszero.state.gradients import parameters_of, set_gradient
from dszero.state.view import ShardView, view_of
from dszero.zero.optim.replicated import step_replicated

_FIRST = -1
"""The id of our hook, which runs before the user's."""


def route_step(optimizer: Optimizer) -> None:
    """Wrap the optimizer's `step`, as a scheduler does. While no engine runs, the wrapper changes nothing."""
    original = optimizer.step
    if getattr(original, "routed_by_dszero", False):
        return

    @functools.wraps(original)
    def step(self: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        view = next(filter(None, map(view_of, parameters_of(self))), None)
        if view is None or view.engine is None or not view.engine.shards:
            return original(closure=closure, **kwargs)
        if not view.is_elementwise(self):
            return step_replicated(view, self, functools.partial(original, **kwargs), closure)
        hidden: dict[Tensor, Tensor] = {}

        # The update sits inside the closure, so the optimizer's hooks surround it as they do in plain torch.
        def closure_and_update() -> Any:
            result = closure() if closure else None
            hidden.update(_update(view, self, kwargs))
            return result

        def show_gradients(*_: Any) -> None:
            while hidden:
                set_gradient(*hidden.popitem())

        hooks = vars(self).get("_optimizer_step_post_hooks", OrderedDict())
        hooks[_FIRST] = show_gradients
        hooks.move_to_end(_FIRST, last=False)
        try:
            return original(closure=closure_and_update, **kwargs)
        finally:
            hooks.pop(_FIRST, None)
            show_gradients()

    step.routed_by_dszero = True  # type: ignore[attr-defined]
    optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]


def _update(view: ShardView, optimizer: Optimizer, kwargs: dict[str, Any]) -> dict[Tensor, Tensor]:
    """Step the shards. Returns the gradients that were used, which the optimizer's own step must not see."""
    view.prepare_for_step()
    engine = view.engine
    assert engine is not None
    params = [param for param in parameters_of(optimizer) if param in engine.shards]
    shares, hidden = {}, {}
    for param in params:
        shard = engine.shards[param]
        # A parameter that is its own master is left to the optimizer itself, so any optimizer works on it.
        if param.grad is not None and shard.master is not param:
            shares[param] = engine.share(param, param.grad)
            hidden[param] = param.grad if view.keeps_gradients_whole else shard.wrap(shares[param])
            param.grad = None
    engine.step(optimizer, shares, **kwargs)
    view.readable.difference_update(params)
    return hidden
