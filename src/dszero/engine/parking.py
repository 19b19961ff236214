"""Moves training state to the host for a while, and brings it back to the same place."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from dszero.engine import partition
from dszero.engine.sharded_tensor import local
from dszero.engine.view import ShardView

KINDS = ("optimizer", "master", "gradients", "weights")


@contextmanager
def parked(view: ShardView, kinds: Collection[str]) -> Iterator[None]:
    """Empty the device storage behind the chosen kinds of state, and refill it on exit.

    The storage objects stay, so the engine's many private views of them are right again afterwards. In between, the
    tensors that a user can reach point at the host copies.
    """
    view.require_present()
    view.send_local_writes()
    copies: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
    moved: list[tuple[Tensor, Tensor]] = []
    view.parked = kinds
    try:
        with torch.inference_mode(False):
            for tensor in _tensors(view, kinds):
                data, storage = tensor.data, tensor.untyped_storage()
                if not data.is_sparse and storage.resizable() and storage.nbytes():
                    if storage._cdata not in copies:
                        host = torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)
                        copies[storage._cdata] = (storage, host)
                    on_host = torch.empty(0, dtype=data.dtype, device="cpu")
                    tensor.data = on_host.set_(
                        copies[storage._cdata][1], data.storage_offset(), data.shape, data.stride()
                    )
                    moved.append((tensor, data))
        for storage, _ in copies.values():
            storage.resize_(0)
        torch.cuda.empty_cache()
        yield
    finally:
        for storage, host in copies.values():
            storage.resize_(host.nbytes())
            storage.copy_(host)
        for tensor, data in moved:
            tensor.data = data
        view.parked = ()


def _tensors(view: ShardView, kinds: Collection[str]) -> list[Tensor]:
    params = list(view.module.parameters())
    found: list[Tensor] = []
    if "optimizer" in kinds:
        states = [state for optimizer in view.optimizers for state in optimizer.state.values()]
        found += [value for state in states for value in state.values() if isinstance(value, Tensor) and value.ndim]
    if "master" in kinds:
        found += view.masters.values()
    if "gradients" in kinds:
        found += [param.grad for param in params if param.grad is not None]
    if "weights" in kinds:
        found += [vars(param)["ds_tensor"] if partition.is_partitioned(param) else param for param in params]
    return list(dict.fromkeys(map(local, found)))
