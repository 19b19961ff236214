"""Counts the bytes of live tensors, which, unlike the process's size, do not depend on the allocator."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    """Sees the storages that operations inside it touch, and adds up their present sizes after each new one."""

    def __init__(self):
        super().__init__()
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
                    self.peak = max(self.peak, self.now)
        return result
