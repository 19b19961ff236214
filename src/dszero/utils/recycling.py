"""Hands out the same memory for each backward's gradients, where nobody still uses it."""

import torch
from torch import Tensor


class Recycler:
    """The host's allocator would map it anew each time, which costs more than the reduction. CUDA's keeps it itself."""

    def __init__(self, numel: int, dtype: torch.dtype, device: torch.device) -> None:
        self._numel = numel
        self._dtype = dtype
        self._device = device
        self._kept: Tensor | None = None

    def take(self) -> Tensor:
        if self._kept is not None and not _is_shared(self._kept):
            return self._kept.detach()
        self._kept = None
        memory = torch.empty(self._numel, dtype=self._dtype, device=self._device)
        if memory.is_cpu:
            self._kept = memory.detach()
        return memory


def _is_shared(tensor: Tensor) -> bool:
    """Whether more than the tensor itself, and the storage's Python object, refer to its memory."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2
