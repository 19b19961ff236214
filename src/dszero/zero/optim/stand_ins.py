"""Makes a parameter act as another tensor, and keeps it the same object, since optimizers look their state up by it."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dszero.state.gradients import set_gradient
from dszero.state.unguarded import unguarded

_SCOPE = "_dszero_stand_ins"
_HIDDEN = ("item",)
"""ZeRO-3 replaces these methods of a parameter with collectives."""


class _StandIns(dict[Tensor, Tensor]):
    def __init__(self, params: Iterable[Tensor], make: Callable[[Tensor], Tensor]) -> None:
        self.classes = {param: type(param) for param in params}
        self.gradients: dict[Tensor, Tensor | None] = {}
        self._make = make

    def __missing__(self, param: Tensor) -> Tensor:
        current = type(param)
        param.__class__ = self.classes[param]
        try:
            return self.setdefault(param, self._make(param))
        finally:
            param.__class__ = current


class _Redirected(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(_Redirected, lambda param: vars(param)[_SCOPE][param], (args, kwargs or {}))
        return func(*args, **kwargs)

    def __hash__(self) -> int:
        return id(self)

    # Optimizers read these of every parameter, and a property is faster than the dispatch.

    @property
    def grad(self) -> Any:
        return vars(self)[_SCOPE].gradients.get(self)

    @grad.setter
    def grad(self, value: Any) -> None:
        vars(self)[_SCOPE].gradients[self] = value

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return vars(self)[_SCOPE][self].device

    @property
    def data(self) -> Tensor:
        return vars(self)[_SCOPE][self].detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        vars(self)[_SCOPE][self] = value.detach()


@functools.cache
def _redirected(base: type) -> type:
    return type(base.__name__, (_Redirected, base), {"ordinary_class": base})


@contextmanager
def redirected(params: Iterable[Tensor], make: Callable[[Tensor], Tensor]) -> Iterator[dict[Tensor, Tensor]]:
    """Each parameter shows no gradient, and acts as `make(param)`. Yields the stand-ins of those that are used."""
    stand_ins = _StandIns(params, make)
    hidden = {p: {name: vars(p).pop(name) for name in _HIDDEN if name in vars(p)} for p in stand_ins.classes}
    for param, kind in stand_ins.classes.items():
        vars(param)[_SCOPE] = stand_ins
        param.__class__ = _redirected(getattr(kind, "unguarded_class", kind))
    try:
        yield stand_ins
    finally:
        for param, kind in stand_ins.classes.items():
            param.__class__ = kind
            del vars(param)[_SCOPE]
            vars(param).update(hidden[param])


@contextmanager
def holding(param: Any, weight: Tensor, gradient: Tensor | None) -> Iterator[None]:
    """Makes a redirected parameter an ordinary one with these values, which custom kernels can read too.

    If the optimizer assigns `p.data`, then `weight` aliases that afterwards.
    """
    kind = type(param)
    param.__class__ = kind.ordinary_class
    with unguarded():
        stored = param.data
        reduced = param.grad
        param.grad = None
        param.data = weight
        param.grad = gradient
    try:
        yield
    finally:
        with unguarded():
            stepped = param.data
            param.grad = None
            param.data = stored
            set_gradient(param, reduced)
        param.__class__ = kind
        if stepped.data_ptr() != weight.data_ptr():
            weight.data = stepped
