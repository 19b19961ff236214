"""Places the optimizer state that is made of whole tensors: on one owner rank, or on all.

A parameter's state may be any nest of containers and objects. All ranks have that nest, with its plain values. Only the
owner has the values of its tensors, so code that reads the state between steps runs as it does on sharded weights.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from dszero.distributed import ranks
from dszero.state.flat_shard import FlatShardSpec
from dszero.state.gather_on_use import GatheredOnUse
from dszero.state.gradients import parameters_of
from dszero.state.optim.sharding import with_inner
from dszero.state.owned_tensor import OwnedTensor
from dszero.state.params.record import shape_of
from dszero.state.sharded_tensor import ShardedTensor, full_tensor, local
from dszero.utils.deferred import DeferredTensor
from dszero.utils.dtypes import master_dtype
from dszero.utils.nested import swap_tensors, tensors_within

Table = dict[Any, Any]
"""Maps parameters to their state, as `optimizer.state` does."""


def tables_of(optimizer: Optimizer) -> dict[tuple[int, str], Table]:
    """Returns each dict that may hold state of the optimizer or one that it wraps, under a key common to all ranks."""
    found: dict[int, tuple[tuple[int, str], Table]] = {}
    for index, each in enumerate(with_inner(optimizer)):
        for name, value in vars(each).items():
            is_by_parameter = isinstance(value, dict) and (not value or any(isinstance(key, Tensor) for key in value))
            if is_by_parameter and not name.startswith("_optimizer_"):  # Those are torch's hooks.
                found.setdefault(id(value), ((index, name), value))
    return dict(found.values())


def state_tensors(optimizer: Optimizer) -> list[Tensor]:
    """Returns the tensors in the state of the optimizer, and of those that it wraps."""
    found = tensors_within([list(table.values()) for table in tables_of(optimizer).values()])
    return [tensor for tensor in found if not isinstance(tensor, torch.nn.Parameter)]


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """Returns the plain tensors that this rank stores for `tensor`, such as the codes and scales of a quantized one."""
    tensor = local(tensor)
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    return [part for name in tensor.__tensor_flatten__()[0] for part in plain_parts(getattr(tensor, name))]


def is_counter(tensor: Tensor) -> bool:
    """Whether `tensor` is a scalar on the host, which every rank has, so that reading it needs no collective."""
    return type(tensor) is Tensor and tensor.ndim == 0 and tensor.is_cpu


def is_flat(tensor: Tensor) -> bool:
    """Whether a flat view loses nothing of `tensor`."""
    return type(tensor) is Tensor and tensor.layout == torch.strided and tensor.is_contiguous() and not vars(tensor)


def owned(tensor: Tensor) -> Tensor:
    """Wraps a tensor that this rank alone holds."""
    if not is_flat(tensor):
        return OwnedTensor(tensor, ranks.rank(), tensor.shape)
    return ShardedTensor(tensor.detach().view(-1), FlatShardSpec.on_rank(tensor.numel(), ranks.rank()), tensor.shape)


def owned_by(owner: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device, flat: bool) -> Tensor:
    """Returns what `owned` gives on `owner`, as the other ranks have it."""
    nothing = torch.empty(0, dtype=dtype, device=device)
    if not flat:
        return OwnedTensor(nothing, owner, shape)
    return ShardedTensor(nothing, FlatShardSpec.on_rank(torch.Size(shape).numel(), owner), shape)


def unwrapped(tensor: Tensor) -> Tensor:
    """Undoes `owned`."""
    if isinstance(tensor, ShardedTensor):
        return tensor.local.view(tensor.shape)
    return tensor.local if isinstance(tensor, OwnedTensor) else tensor


def is_on(tensor: Tensor, owner: int | None) -> bool:
    """Whether `tensor` is held by `owner`, or by every rank if that is None."""
    if owner is None or is_counter(tensor):
        return not isinstance(tensor, GatheredOnUse | DeferredTensor)
    if isinstance(tensor, ShardedTensor):
        return tensor.split == FlatShardSpec.on_rank(tensor.numel(), owner)
    return isinstance(tensor, OwnedTensor) and tensor.owner == owner


def place(state: Any, param: Tensor, owner: int | None, device: torch.device, kept: Collection[int]) -> Any:
    """Moves the state of `param` to `owner`, or to all ranks, one tensor at a time. Every rank must call this.

    `kept` has the ids of tensors that stay as they are. Only the owner sees what kind of tensor it has read, so
    `Mirror.share` must follow.
    """

    def placed(tensor: Tensor) -> Tensor:
        if id(tensor) in kept or (owner is None and _is_offloaded(tensor)):
            return tensor
        is_saved = isinstance(tensor, DeferredTensor)
        # What a constructor made in the weight's half precision will meet fp32 masters.
        dtype = master_dtype(param.dtype) if tensor.dtype == param.dtype and not is_saved else tensor.dtype
        if is_on(tensor, owner) and not (is_counter(tensor) and device.type != "cpu"):
            return tensor.to(device, dtype)
        value = full_tensor(tensor)
        if owner not in (None, ranks.rank()):
            return owned_by(owner, tensor.shape, dtype, device, flat=True)
        value = (value.read() if isinstance(value, DeferredTensor) else value).to(device, dtype, copy=True)
        return value if owner is None else owned(value)

    return swap_tensors(state, placed)


def place_the_rest(optimizer: Optimizer, device: torch.device, kept: Collection[int]) -> None:
    """Gives the masters' dtype and device to parameter-shaped state that is kept elsewhere, such as in a list."""
    forms = {(shape_of(param), param.dtype) for param in parameters_of(optimizer)}
    tables = {id(table) for table in tables_of(optimizer).values()}

    def placed(tensor: Tensor) -> Tensor:
        is_state = type(tensor) is Tensor and tensor.ndim and (tensor.shape, tensor.dtype) in forms
        if not is_state or id(tensor) in kept or _is_offloaded(tensor):
            return tensor
        return tensor.to(device, master_dtype(tensor.dtype))

    for each in with_inner(optimizer):
        objects = {id(value) for value in vars(each).values() if not isinstance(value, dict | list)}
        swap_tensors(vars(each), placed, tables | objects)


def _is_offloaded(tensor: Tensor) -> bool:
    """Whether the optimizer itself keeps `tensor` in pinned host memory."""
    return type(tensor) is Tensor and tensor.layout == torch.strided and tensor.is_pinned()
