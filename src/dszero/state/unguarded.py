"""Switches between the user's view of a sharded parameter and the engine's.

Under its guard, a sharded parameter shows its full shape. The engine needs the tensor as it is stored: empty under
ZeRO-3, or this rank's shard under tensor or expert parallelism. So each call into DeepSpeed runs unguarded.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")

unguarded = torch._C.DisableTorchFunctionSubclass
guarded = torch._C._EnableTorchFunction
"""Context manager that re-enables the guard while the engine calls user code."""


def runs_unguarded(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        with unguarded():
            return function(*args, **kwargs)

    return run
