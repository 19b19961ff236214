"""Finds the tensors in any nest of containers and objects."""

from collections import deque
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

_NOT_ENTERED = (type, ModuleType, FunctionType, MethodType, Optimizer, nn.Module)


def swap_tensors(node: Any, change: Callable[[Tensor], Any], seen: set[int] | None = None) -> Any:
    """Puts `change(tensor)` in the place of each tensor. This edits `node`, and returns it or its replacement.

    `seen` has the ids of the containers to leave out.
    """
    if isinstance(node, Tensor):
        return change(node)
    seen = set() if seen is None else seen
    if isinstance(node, tuple):
        items = [swap_tensors(item, change, seen) for item in node]
        is_same = all(new is old for new, old in zip(items, node, strict=True))
        return node if is_same else getattr(node, "_make", type(node))(items)
    if id(node) in seen or isinstance(node, _NOT_ENTERED):
        return node
    seen.add(id(node))
    members: Any = node if isinstance(node, dict | list | deque) else getattr(node, "__dict__", {})
    for key in range(len(members)) if isinstance(members, list | deque) else list(members):
        if (new := swap_tensors(members[key], change, seen)) is not members[key]:
            members[key] = new
    return node


def tensors_within(node: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    swap_tensors(node, note)
    return found
