"""Broadcasts a batch or a step's results along parallel axes. Containers are pickled, but tensor data is not."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dszero.distributed.dims import ParallelDims

_BUCKET_BYTES = 2**20


def broadcast(value: Any, dims: ParallelDims, axes: Sequence[str], source: int, device: torch.device) -> Any:
    """Returns the value of the rank at index `source` along `axes`, on every rank of that group."""
    on_device = dims.group(*axes)
    on_host = dims.group(*axes, on_host=True)
    tensors: list[Tensor] = []
    box = [_pack(value, tensors) if on_host.rank() == source else None]
    dist.broadcast_object_list(box, group=on_host, group_src=source)
    if on_host.rank() != source:
        value = _unpack(box[0] or b"", tensors, device)
    for is_cpu, group in ((True, on_host), (False, on_device)):
        if chosen := [tensor for tensor in tensors if tensor.is_cpu == is_cpu and tensor.numel()]:
            dist._broadcast_coalesced(group, chosen, _BUCKET_BYTES, source)
    return value


def _pack(value: Any, tensors: list[Tensor]) -> bytes:
    class Packer(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if not isinstance(item, Tensor) or item.layout != torch.strided or item.is_nested:
                return None
            # The broadcast also writes to the source tensor, which may be a view of the dataset.
            tensors.append(item.detach().clone(memory_format=torch.contiguous_format))
            return tuple(item.shape), item.dtype, item.is_cpu

    Packer(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def _unpack(packed: bytes, tensors: list[Tensor], device: torch.device) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, form: Any) -> Tensor:
            shape, dtype, is_cpu = form
            tensors.append(torch.empty(shape, dtype=dtype, device="cpu" if is_cpu else device))
            return tensors[-1]

    return Unpacker(io.BytesIO(packed)).load()
