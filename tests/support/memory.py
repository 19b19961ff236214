"""Counts the bytes of live tensors, which, unlike the process's size, do not depend on the allocator."""

import time
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    """Sees the storages that operations inside it touch, and adds up their present sizes after each new one."""

    def __init__(self, patience=0.0):
        """gloo's threads let go of a tensor just after its collective ends. A new peak waits `patience` for that."""
        super().__init__()
        self._patience = patience
        self.peak, self._storages = 0, weakref.WeakSet()

    @property
    def now(self):
        return sum(storage.nbytes() for storage in list(self._storages))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if type(leaf) is torch.Tensor and not leaf.is_meta and leaf.layout == torch.strided:
                storage = leaf.untyped_storage()
                if storage.nbytes() > 1024 and (
                    storage not in self._storages or func is torch.ops.aten.set_.source_Storage
                ):
                    self._storages.add(storage)
                    if self.now > self.peak:
                        time.sleep(self._patience)
                        self.peak = max(self.peak, self.now)
        return result
