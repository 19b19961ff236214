"""Walks over the tensors of a checkpoint."""

import copy
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from dszero.distributed import ranks
from dszero.errors import CheckpointError

T = TypeVar("T", bound=Tensor)
Checkpoint = dict[str, Any]
Place = tuple[Any, ...]
"""The keys and indices that lead to a value."""

MODEL_STATE = ("state_dict", "optimizer_states")
OURS = "dszero"
"""The key of what a checkpoint holds beyond Lightning's own entries."""


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def replace(
    node: Any, change: Callable[[Place, Any], Any], select: Callable[[Any], bool] = _is_tensor, place: Place = ()
) -> Any:
    """A copy of the containers, with `change(place, value)` for each selected value."""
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
    """Like `replace`, but tied weights stay one tensor."""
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
    """Equal for tied weights, which a state dict holds as separate tensors."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def without_surplus(tensor: Tensor) -> Tensor:
    """The same values on a storage of their own size: `torch.save` would write all of the buffer behind a view."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_quantized:
        return tensor
    if tensor.untyped_storage().nbytes() <= tensor.nbytes:
        return tensor
    if not tensor.is_contiguous() or not tensor.numel():
        return tensor.clone()
    start = int(tensor.storage_offset()) * tensor.element_size()
    return tensor.new_empty(0).set_(tensor.untyped_storage()[start : start + tensor.nbytes]).view(tensor.shape)


def matching(own: dict[Place, T], wanted: Iterable[Place]) -> dict[Place, T]:
    """This rank's tensors at the places that rank 0 wants. A hook may have given each rank another checkpoint."""
    shapes = ranks.broadcast_object({place: own[place].shape for place in wanted})
    with ranks.failing_together():
        for place, shape in shapes.items():
            if place not in own or own[place].shape != shape:
                raise CheckpointError(
                    f"Rank {ranks.rank()} lacks its part of {label(place)}. "
                    "Make the same edits in on_save_checkpoint on every rank."
                )
    return {place: own[place] for place in shapes}
