"""Changes to objects, classes and modules that are undone when their scope ends."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, ParamSpec

from torch import nn
from torch.utils.hooks import RemovableHandle

P = ParamSpec("P")
Changes = Iterator[AbstractContextManager[Any]]
_MISSING: Any = object()


def reversible(changes: Callable[P, Changes]) -> Callable[P, AbstractContextManager[None]]:
    """Makes one context manager from a generator of several, which it enters in order."""

    @contextmanager
    @functools.wraps(changes)
    def applied(*args: P.args, **kwargs: P.kwargs) -> Iterator[None]:
        with ExitStack() as scope:
            for change in changes(*args, **kwargs):
                scope.enter_context(change)
            yield

    return applied


@contextmanager
def replaced(target: object, name: str, value: Any) -> Iterator[None]:
    """Replaces an attribute of `target` itself. An inherited one is only shadowed."""
    if not isinstance(target, type):
        with replaced_item(vars(target), name, value):  # Bypasses `nn.Module.__setattr__`.
            yield
        return
    original = vars(target).get(name, _MISSING)
    setattr(target, name, value)
    try:
        yield
    finally:
        if original is _MISSING:
            delattr(target, name)
        else:
            setattr(target, name, original)


@reversible
def all_replaced(target: object, **values: Any) -> Changes:
    return (replaced(target, name, value) for name, value in values.items())


@contextmanager
def replaced_item(mapping: MutableMapping[Any, Any], key: Any, value: Any) -> Iterator[None]:
    original = mapping.get(key, _MISSING)
    mapping[key] = value
    try:
        yield
    finally:
        if original is _MISSING:
            mapping.pop(key, None)
        else:
            mapping[key] = original


@contextmanager
def on_exit(callback: Callable[..., Any], *args: Any) -> Iterator[None]:
    try:
        yield
    finally:
        callback(*args)


def method_wrapped(module: nn.Module, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Routes calls of a method to `wrapper(method, *args, **kwargs)`. Copies of the module keep the original."""
    return replaced(module, name, _Wrapped(module, name, wrapper))


class _Wrapped:
    def __init__(self, module: nn.Module, name: str, wrapper: Callable[..., Any]) -> None:
        self._module = module
        self._name = name
        self._wrapper = wrapper
        self._method = getattr(module, name)
        self._own = vars(module).get(name)
        self.__signature__ = inspect.signature(self._method)  # Hugging Face's `generate` inspects the signature.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._method, *args, **kwargs)

    def __reduce__(self) -> Any:
        if self._own is not None:
            return functools.partial, (self._own,)
        return functools.partial, (getattr(type(self._module), self._name), self._module)


def has_own_forward(module: nn.Module) -> bool:
    """Whether the user has set `forward` on the instance. The partial left by copying a wrapped module is ignored."""
    forward = vars(module).get("forward")
    while isinstance(forward, functools.partial):
        forward = forward.func
    return forward not in (None, type(module).forward)


class OwnHook(functools.partial[Any]):
    """A module hook that becomes a no-op when the module is copied or pickled, so that the copy keeps nothing alive."""

    def __reduce__(self) -> Any:
        return functools.partial, (do_nothing,)


def wrap_hooks(handles: Iterable[RemovableHandle], wrapper: Callable[[Any], Any]) -> None:
    """Wraps hooks that are already registered. They keep their order, and their handles still remove them."""
    for handle in handles:
        if (hooks := handle.hooks_dict_ref()) is not None and handle.id in hooks:
            hooks[handle.id] = wrapper(hooks[handle.id])


def drop_attributes(target: Any, names: Collection[str]) -> None:
    for name in vars(target).keys() & names:
        delattr(target, name)


def do_nothing(*_: Any, **__: Any) -> None:
    pass
