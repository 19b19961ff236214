"""Changes how a module runs, and leaves its class, its hooks and the names of its parameters as they are."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn


@contextmanager
def method_replaced(module: nn.Module, name: str, method: Any) -> Iterator[None]:
    own = vars(module).get(name)
    vars(module)[name] = method
    try:
        yield
    finally:
        if own is None:
            del vars(module)[name]
        else:
            vars(module)[name] = own


def method_wrapped(module: nn.Module, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """`wrapper` gets the method, and then its arguments. A copy of the module has the plain method."""
    return method_replaced(module, name, _Wrapped(module, name, wrapper))


class _Wrapped:
    def __init__(self, module: nn.Module, name: str, wrapper: Callable[..., Any]) -> None:
        self._module, self._name, self._wrapper, self._method = module, name, wrapper, getattr(module, name)
        self.__signature__ = inspect.signature(self._method)  # Hugging Face's `generate` chooses its arguments by it.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._method, *args, **kwargs)

    def __reduce__(self) -> Any:
        return functools.partial, (getattr(type(self._module), self._name), self._module)
