"""Saves state that one rank owns and that is no plain tensor: a tensor subclass, or an object with tensors in it."""

import copy
import io
from typing import Any

import torch
from torch import Tensor

from dszero.checkpoint import tree
from dszero.distributed import ranks
from dszero.errors import CheckpointError
from dszero.state.flat_shard import FlatShardSpec
from dszero.state.optim import whole
from dszero.state.owned_tensor import OwnedTensor
from dszero.state.sharded_tensor import ShardedTensor
from dszero.utils.nested import tensors_within


class Pickled(ShardedTensor):
    """The bytes that `torch.save` writes for a value, held by its owner."""

    form: tuple[list[int], torch.dtype] | None = None
    """The shape and dtype of the value, if it is a tensor."""


def pickle_owned(state: dict[str, Any]) -> dict[str, Any]:
    """Returns an optimizer's state dict with each such value as `Pickled`. Every rank must call this."""
    own: dict[tree.Place, Tensor] = {}

    def serialize(place: tree.Place, value: Any) -> None:
        if not all(whole.is_on(each, ranks.rank()) for each in _owned_in(value)):
            return
        on_host = {id(each): whole.unwrapped(each).detach().cpu() for each in _owned_in(value)}
        buffer = io.BytesIO()
        torch.save(on_host.get(id(value)) if isinstance(value, Tensor) else copy.deepcopy(value, on_host), buffer)
        own[place] = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)

    tree.replace(state, serialize, _needs_pickling)
    heard = ranks.all_gather_object({place: len(data) for place, data in own.items()})
    found = {place: (rank, size) for rank, sizes in enumerate(heard) for place, size in sizes.items()}

    def pickled(place: tree.Place, value: Any) -> Pickled:
        if place not in found:
            raise CheckpointError(
                f"The optimizer's {tree.label(place)} holds state of several ranks. Keep each parameter's state apart, "
                "or set optimizer_sharding='replicated'."
            )
        owner, size = found[place]
        data = own.get(place, torch.empty(0, dtype=torch.uint8, device="cpu"))
        result = Pickled(data, FlatShardSpec.on_rank(size, owner), [size])
        result.form = (list(value.shape), value.dtype) if isinstance(value, Tensor) else None
        return result

    return tree.replace(state, pickled, _needs_pickling)


def unpickle(data: Tensor, weights_only: bool | None) -> Any:
    return torch.load(io.BytesIO(data.numpy().data), map_location="cpu", weights_only=weights_only)


def _owned_in(value: Any) -> list[Tensor]:
    return [each for each in tensors_within(value) if isinstance(each, ShardedTensor | OwnedTensor)]


def _needs_pickling(value: Any) -> bool:
    is_traversed = isinstance(value, dict | ShardedTensor) or type(value) in (list, tuple)
    return not is_traversed and bool(_owned_in(value))
