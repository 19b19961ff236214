"""Steps a per-tensor optimizer: each rank runs the user's `step` on the whole parameters that it owns.

The groups stay as they are. The other parameters show no gradient, and have no values.
"""

import functools
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from dszero.state.gradients import gradients_aside, parameters_of
from dszero.state.optim.agreement import require_equal_outside_owners
from dszero.state.optim.sharding import with_inner
from dszero.utils.patching import all_replaced
from dszero.zero.engine import Engine
from dszero.zero.optim.buckets import split_into_buckets
from dszero.zero.optim.owner_step import OwnerStep

_TORCH = sys.modules[Optimizer.__module__]
_checked: WeakSet[Optimizer] = WeakSet()


def step_by_owner(
    engine: Engine,
    optimizer: Optimizer,
    stepped: Optimizer,
    step: Callable[..., Any],
    closure: Callable[[], Any] | None,
    kwargs: dict[str, Any],
) -> Any:
    """`step` is that of `stepped`: the optimizer, or one that it wraps. Its hooks run once, on sharded tensors."""
    sharding = engine.view.sharding_of(optimizer)

    def update(_: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        way = _in_buckets if sharding.has_buckets else _in_one_call
        with _without_hooks(stepped):
            return way(engine, optimizer, functools.partial(step, **kwargs), closure)

    has_hooks = "_optimizer_step_pre_hooks" in vars(stepped)  # A wrapper may skip torch's constructor.
    result = (Optimizer.profile_hook_step(update) if has_hooks else update)(stepped, closure=closure, **kwargs)
    if not sharding.has_buckets and optimizer not in _checked:  # Better now than at the first checkpoint.
        _checked.add(optimizer)
        with suppress(AttributeError, NotImplementedError):  # A wrapper that is never saved needs no state dict.
            require_equal_outside_owners(optimizer, optimizer.state_dict())
    engine.view.readable.difference_update(parameters_of(optimizer))
    return result


def _in_buckets(
    engine: Engine, optimizer: Optimizer, step: Callable[[], Any], closure: Callable[[], Any] | None
) -> Any:
    """Steps one bucket while the next one arrives and the last one returns."""
    with torch.enable_grad():
        result = closure() if closure else None
    with OwnerStep(engine, optimizer).running() as state:
        rewind = _bookmark(optimizer)
        buckets = map(state.bucket, split_into_buckets(engine, list(state.gradients), state.owners))
        arriving = next(buckets, None)
        returning = None
        while (bucket := arriving) is not None:
            arriving = next(buckets, None)
            # Parameters that the engine does not train get their one step with the last bucket.
            with bucket.in_parameters(), gradients_aside(state.others if arriving else ()), state.noting_failure():
                rewind()
                step()
            if returning:
                returning.wait()
            returning = bucket.send_back()
        if returning:
            returning.wait()
    return result


def _in_one_call(
    engine: Engine, optimizer: Optimizer, step: Callable[..., Any], closure: Callable[[], Any] | None
) -> Any:
    """Calls `step` once, with all that this rank owns. It may call the closure at any point, and repeatedly."""

    @contextmanager
    def on_owners() -> Iterator[None]:
        with OwnerStep(engine, optimizer).running() as state:
            bucket = state.bucket(state.trained)
            with bucket.in_parameters(), state.noting_failure(), _warning_of_random_numbers(optimizer, engine.device):
                yield
            bucket.send_back().wait()

    with ExitStack() as scope:

        def with_sharded_weights() -> Any:
            assert closure is not None
            scope.close()
            result = closure()
            scope.enter_context(on_owners())
            return result

        if closure:
            return step(closure=with_sharded_weights)
        scope.enter_context(on_owners())
        return step()


@contextmanager
def _warning_of_random_numbers(optimizer: Optimizer, device: torch.device) -> Iterator[None]:
    def rng_state() -> list[Tensor]:
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]

    before = rng_state()
    yield
    if not all(map(torch.equal, before, rng_state())):
        warnings.warn(
            f"optimizer_sharding='tensor': {type(optimizer).__name__} draws random numbers, and each rank draws only "
            "for the parameters that it owns. They differ from those under DDP.",
            stacklevel=1,
        )


def _bookmark(optimizer: Optimizer) -> Callable[[], None]:
    """Returns a function that resets the counters of the optimizer and its groups, so that each step counts once."""
    nested = with_inner(optimizer)
    records = [*map(vars, nested), *(group for each in nested for group in each.param_groups)]
    copies = [dict(record) for record in records]

    def rewind() -> None:
        for record, copy in zip(records, copies, strict=True):
            record.clear()
            record.update(copy)

    return rewind


@contextmanager
def _without_hooks(optimizer: Optimizer) -> Iterator[None]:
    with (
        all_replaced(optimizer, _optimizer_step_pre_hooks=OrderedDict(), _optimizer_step_post_hooks=OrderedDict()),
        all_replaced(_TORCH, _global_optimizer_pre_hooks=OrderedDict(), _global_optimizer_post_hooks=OrderedDict()),
    ):
        yield
