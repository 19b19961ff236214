"""Changes how a module runs, and leaves its class, its hooks and the names of its parameters as they are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def method_replaced(module: nn.Module, name: str, method: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get(name)
    vars(module)[name] = method
    try:
        yield
    finally:
        if own is None:
            del vars(module)[name]
        else:
            vars(module)[name] = own
