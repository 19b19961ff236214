"""Detects and undoes the changes that a pass through the step makes to the module's attributes."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

_MOST_COPIED = 2**16


class Snapshot:
    """Records a module's number and tensor attributes, and the lengths of its lists."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._marks = marks(module)
        self._values = {name: value for name, value in _own(module).items() if isinstance(value, Real | Tensor)}
        self._copies = {
            name: value.detach().clone()
            for name, value in self._values.items()
            if type(value) is Tensor and value.numel() <= _MOST_COPIED
        }
        self._lists = [(value, len(value)) for value in vars(module).values() if type(value) is list]

    def changed(self) -> list[str]:
        """Returns the names of the number and tensor attributes that were changed or added since the snapshot."""
        now = marks(self._module)
        own = _own(self._module)
        return [name for name in now if now[name] != self._marks.get(name) and isinstance(own[name], Real | Tensor)]

    def restore(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._values:
                setattr(self._module, name, self._values[name])
            elif hasattr(type(self._module), name):  # It was a class attribute originally.
                vars(self._module).pop(name, None)
            if name in self._copies:
                self._values[name].data.copy_(self._copies[name])  # type: ignore[union-attr]

    def shorten_lists(self) -> None:
        for value, length in self._lists:
            del value[length:]


def marks(module: nn.Module) -> dict[str, Any]:
    """Returns a marker per attribute, which changes when the attribute is set, appended to, or edited in place."""

    def mark(value: Any, depth: int = 0) -> Any:
        if isinstance(value, Tensor):
            with torch._C.DisableTorchFunction():
                return id(value), value.is_inference() or value._version
        if type(value).__name__ in ("dict", "defaultdict", "Counter") and depth < 2:
            return [mark(each, depth + 1) for each in value.values()]
        if isinstance(value, list | set):
            return id(value), len(value)
        return repr(value) if isinstance(value, Real | str) else id(value)

    return {name: mark(value) for name, value in _own(module).items()}


def _own(module: nn.Module) -> dict[str, Any]:
    own = {name: value for name, value in vars(module).items() if name not in ("log", "_parameters", "_buffers")}
    return own | module._buffers
