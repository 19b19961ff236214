"""Keeps the user's aliases of a weight, such as the values of a `state_dict`, valid when the weight's memory moves."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from dszero.state.params.owners import owner_of
from dszero.state.params.record import record_of
from dszero.state.sharded_tensor import ShardedTensor
from dszero.state.unguarded import runs_unguarded


class _Place(NamedTuple):
    param: Tensor
    storage: StorageWeakRef
    offset: int
    size: int


@contextmanager
def following(module: nn.Module) -> Iterator[None]:
    """Moves the aliases of each unsharded weight that gets other memory in this scope."""
    places = [_place_of(param) for param in module.parameters() if not owner_of(param) and _is_plain(param)]
    yield
    _follow(places)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and torch._C._has_storage(tensor) and tensor.numel() > 0


def _place_of(param: Tensor) -> _Place:
    size = param.numel() if param.is_contiguous() else 0
    return _Place(param, StorageWeakRef(param.untyped_storage()), int(param.storage_offset()), size)


@runs_unguarded
@torch.no_grad()
def _follow(places: list[_Place]) -> None:
    abandoned: dict[int, list[_Place]] = {}
    for place in places:
        if not place.storage.expired() and place.storage.cdata != place.param.untyped_storage()._cdata:
            abandoned.setdefault(place.storage.cdata, []).append(place)
    # torch does not list the tensors on a storage. Few runs get here, since old memory that nobody holds is freed.
    for tensor in [each for each in gc.get_objects() if type(each) is Tensor] if abandoned else ():
        for place in abandoned.get(tensor.untyped_storage()._cdata, ()) if _is_plain(tensor) else ():
            start = int(tensor.storage_offset()) - place.offset
            end = start + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            if start >= 0 and end < place.size and tensor.dtype == place.param.dtype and not tensor.requires_grad:
                _move(tensor, place.param, start)
                break


def _move(alias: Any, param: Tensor, start: int) -> None:
    owner = owner_of(param)
    weight: Any = owner.for_state_dict(param) if owner else param.data
    if not isinstance(weight, ShardedTensor):
        if weight.device == alias.device:
            alias.data = weight.as_strided(alias.shape, alias.stride(), weight.storage_offset() + start)
    elif alias.shape == weight.shape and alias.is_contiguous() and alias._use_count() == 1:
        torch.utils.swap_tensors(alias, ShardedTensor(weight.local, weight.split, weight.shape))
        record_of(param).for_user(alias)
