"""Utilities that traverse the tensors in a checkpoint's nested containers."""

import copy
import io
import pickle
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

from dszero.distributed import ranks
from dszero.errors import CheckpointError

T = TypeVar("T", bound=Tensor)
Checkpoint = dict[str, Any]
Place = tuple[Any, ...]
"""The path of keys and indices that leads to a value."""

MODEL_STATE = ("state_dict", "optimizer_states")
OURS = "dszero"
"""Checkpoint key under which dszero stores its own entries."""


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def replace(
    node: Any, change: Callable[[Place, Any], Any], select: Callable[[Any], bool] = _is_tensor, place: Place = ()
) -> Any:
    """Returns a copy of the containers, with each selected value replaced by `change(place, value)`."""
    if select(node):
        return change(place, node)
    if isinstance(node, dict):
        result = copy.copy(node)  # Keeps the type, and the `_metadata` of a state dict.
        for key, value in node.items():
            result[key] = replace(value, change, select, (*place, key))
        return result
    if type(node) in (list, tuple):
        return type(node)(replace(value, change, select, (*place, index)) for index, value in enumerate(node))
    return node


def once_each(checkpoint: Checkpoint, change: Callable[[Tensor], Tensor]) -> Checkpoint:
    """Works like `replace`, but changes tied weights once, so that they stay one tensor."""
    done: dict[Hashable, Tensor] = {}

    def changed(_: Place, tensor: Tensor) -> Tensor:
        if (key := identity(tensor)) not in done:
            done[key] = change(tensor)
        return done[key]

    return replace(checkpoint, changed)


def tensors_in(node: Any) -> dict[Place, Tensor]:
    found: dict[Place, Tensor] = {}
    replace(node, found.setdefault)
    return found


def label(place: Place) -> str:
    return ".".join(map(str, place))


def identity(tensor: Tensor) -> Hashable:
    """Returns a key that is equal for tied weights, which a state dict holds as separate tensors."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def without_surplus(tensor: Tensor) -> Tensor:
    """Returns the tensor on a storage of its own size, since `torch.save` writes the whole buffer behind a view."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_quantized:
        return tensor
    if tensor.untyped_storage().nbytes() <= tensor.nbytes:
        return tensor
    if not tensor.is_contiguous() or not tensor.numel():
        return tensor.clone()
    start = int(tensor.storage_offset()) * tensor.element_size()
    return tensor.new_empty(0).set_(tensor.untyped_storage()[start : start + tensor.nbytes]).view(tensor.shape)


def matching(own: dict[Place, T], wanted: Iterable[Place]) -> dict[Place, T]:
    """Returns this rank's tensors at the paths that rank 0 wants. A hook may have made the checkpoints differ."""
    shapes = ranks.broadcast_object({place: own[place].shape for place in wanted})
    with ranks.failing_together():
        for place, shape in shapes.items():
            if place not in own or own[place].shape != shape:
                raise CheckpointError(
                    f"Rank {ranks.rank()} lacks its part of {label(place)}. "
                    "Make the same edits in on_save_checkpoint on every rank."
                )
    return {place: own[place] for place in shapes}


def pickled_tensors(node: Any) -> set[Tensor]:
    """Returns the tensors that pickling `node` would reach, also inside objects."""
    finder = _Finder()
    with suppress(Exception):  # The save itself reports what cannot be pickled.
        finder.dump(node)
    return finder.found


class _Finder(pickle.Pickler):
    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.found: set[Tensor] = set()

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor):
            return None
        self.found.add(value)
        return 0
