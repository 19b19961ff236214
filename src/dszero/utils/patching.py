"""Changes how a module runs, and leaves its class, its hooks and the names of its parameters as they are."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle


@contextmanager
def replaced(module: object, name: str, method: Any) -> Iterator[None]:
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
    """`wrapper` gets the method, and then its arguments. A copy of the module has the method as it was."""
    return replaced(module, name, _Wrapped(module, name, wrapper))


class _Wrapped:
    def __init__(self, module: nn.Module, name: str, wrapper: Callable[..., Any]) -> None:
        self._module, self._name, self._wrapper, self._method = module, name, wrapper, getattr(module, name)
        self._own = vars(module).get(name)
        self.__signature__ = inspect.signature(self._method)  # Hugging Face's `generate` chooses its arguments by it.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._method, *args, **kwargs)

    def __reduce__(self) -> Any:
        if self._own is not None:
            return functools.partial, (self._own,)
        return functools.partial, (getattr(type(self._module), self._name), self._module)


def has_own_forward(module: nn.Module) -> bool:
    """Whether the user has put one on the instance. What a copy of a wrapped module has there does not count."""
    forward = vars(module).get("forward")
    while isinstance(forward, functools.partial):
        forward = forward.func
    return forward not in (None, type(module).forward)


class OwnHook(functools.partial[Any]):
    """A copy of a module takes its hooks along. There, this one does nothing, and keeps nothing alive."""

    def __reduce__(self) -> Any:
        return functools.partial, (_do_nothing,)


def keep_from_copies(handles: Iterable[RemovableHandle]) -> None:
    """For hooks that are registered already."""
    for handle in handles:
        if (hooks := handle.hooks_dict_ref()) is not None and handle.id in hooks:
            hooks[handle.id] = OwnHook(hooks[handle.id])


def _do_nothing(*_: Any) -> None:
    pass
