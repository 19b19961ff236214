"""Frees a device storage, and restores it later from a host copy.

The storage object survives, so the engine's many private views of it are valid again after the restore. In between, the
user-visible tensors point at the host copy.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from dszero.state.optim.whole import plain_parts, state_tensors
from dszero.state.sharded_tensor import local
from dszero.state.unguarded import runs_unguarded


class HostCopy:
    """Moves one storage to the host and back. If copies run on a `stream`, the tensors' next user must wait for it."""

    def __init__(self, storage: UntypedStorage) -> None:
        self.storage = storage
        self.nbytes = storage.nbytes()
        self.tensors: list[Tensor] = []
        self._host: Tensor | None = None
        self._originals: list[Tensor] = []

    @torch.inference_mode(False)
    @runs_unguarded
    def offload(self, host: Tensor, stream: torch.cuda.Stream | None = None) -> None:
        with self._on(stream):
            host.copy_(self._bytes(), non_blocking=stream is not None)
        if stream is not None:
            self._bytes().record_stream(stream)  # Prevents reuse of the memory before the copy has read it.
        self._host = host
        self._originals = [tensor.data for tensor in self.tensors]
        for tensor, data in zip(self.tensors, self._originals, strict=True):
            on_host = torch.empty(0, dtype=data.dtype, device="cpu")
            tensor.data = on_host.set_(host.untyped_storage(), data.storage_offset(), data.shape, data.stride())
        self.storage.resize_(0)

    @torch.inference_mode(False)
    @runs_unguarded
    def reload(self, stream: torch.cuda.Stream | None = None) -> None:
        if self._host is None:
            return
        self.storage.resize_(self.nbytes)
        with self._on(stream):
            self._bytes().copy_(self._host, non_blocking=stream is not None)
        for tensor, data in zip(self.tensors, self._originals, strict=True):
            tensor.data = data
        self._host = None
        self._originals = []

    def _bytes(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self.storage.device).set_(self.storage)

    def _on(self, stream: torch.cuda.Stream | None) -> AbstractContextManager[Any]:
        if stream is None:
            return nullcontext()
        # Queued kernels may still write this state, or use the memory that was just allocated for it.
        stream.wait_stream(torch.cuda.current_stream())
        return torch.cuda.stream(stream)


@runs_unguarded
def by_storage(tensors: Iterable[Tensor]) -> list[HostCopy]:
    copies: dict[int, HostCopy] = {}
    for tensor in dict.fromkeys(map(local, tensors)):
        if not tensor.is_sparse and (storage := tensor.untyped_storage()).resizable() and storage.nbytes():
            copies.setdefault(storage._cdata, HostCopy(storage)).tensors.append(tensor)
    return list(copies.values())


def optimizer_tensors(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    tensors = [tensor for optimizer in optimizers for tensor in state_tensors(optimizer)]
    return [part for tensor in tensors for part in plain_parts(tensor) if part.ndim]
