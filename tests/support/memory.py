"""Counts the bytes of live tensors, which do not depend on the allocator, and the bytes sent."""

import time
import weakref

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dszero.parallel.tensor.logits import Logits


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
        if Logits in types:
            return NotImplemented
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


class SentBytes(TorchDispatchMode):
    """Adds up what a rank would send, on average, if the collectives inside it ran as rings."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if Logits in types:
            return NotImplemented
        if func.namespace == "c10d" and (name := func.overloadpacket.__name__) not in ("recv_", "barrier"):
            size = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject))).size()
            tensors = args[1] if "reduce_scatter" in name or "alltoall" in name else args[0]
            share = 1 if name == "send" else (size - 1) / size * (2 if "allreduce" in name else 1)
            self.total += share * sum(each.nbytes for each in tree_leaves(tensors))
        return func(*args, **(kwargs or {}))
