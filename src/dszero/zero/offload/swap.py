"""File-backed tensors for NVMe offload.

Between uses, such a tensor is an mmap of its file, so checkpoints and `dszero.tensors` treat it like any other, and the
OS may evict its pages at any time. A step bypasses the mmap: it borrows a buffer, which DeepSpeed's asynchronous direct
I/O fills and writes back. Linux keeps the two coherent as long as they are not used concurrently.
"""

import mmap
import os
import resource
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dszero.config.memory import format_bytes
from dszero.errors import ShardError
from dszero.state.sharded_tensor import local

SMALLEST_BYTES = 2**16
"""Minimum size of a swapped tensor. Smaller ones stay in memory."""
_PAGE = 4096


class _File(mmap.mmap):
    path: Path


class Swap:
    """Manages one rank's swap folder, which is deleted when the job ends."""

    def __init__(self, root: Path, aio: Any, options: dict[str, Any], pinned: bool) -> None:
        # Each mapping keeps its file open, and a large model has thousands.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self.folder = Path(tempfile.mkdtemp(prefix="dszero-", dir=root))
        self.close = weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self.reads = _Queue(aio.aio_handle(**options))
        self.writes = _Queue(aio.aio_handle(**options))
        self._pinned = pinned
        self._unit = _PAGE * self.reads.handle.get_intra_op_parallelism()
        self._files: weakref.WeakValueDictionary[int, _File] = weakref.WeakValueDictionary()

    def empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        size = self._aligned(max(numel * dtype.itemsize, 1))
        descriptor, name = tempfile.mkstemp(".swap", dir=self.folder)
        try:
            os.posix_fallocate(descriptor, 0, size)  # On a full disk, writing to a mapping would kill the process.
            file = _File(descriptor, size)
        except OSError as error:
            raise ShardError(f"offload.nvme_path: cannot make a file in {self.folder} ({error.strerror}).") from None
        finally:
            os.close(descriptor)
        file.path = Path(name)
        weakref.finalize(file, file.path.unlink, missing_ok=True)
        tensor = torch.frombuffer(file, dtype=dtype)
        self._files[tensor.data_ptr()] = file
        return tensor[:numel]

    def adopt(self, tensor: Tensor) -> None:
        """Moves a tensor that owns its storage into a swap file."""
        if tensor.nbytes >= SMALLEST_BYTES and self.file_of(tensor) is None:
            tensor.data = self.empty(tensor.numel(), tensor.dtype).view(tensor.shape).copy_(tensor)
            self.drop_pages([tensor])

    def file_of(self, tensor: Tensor) -> _File | None:
        return self._files.get(tensor.untyped_storage().data_ptr())

    def drop_pages(self, tensors: Iterable[Tensor]) -> None:
        """Evicts the pages of `tensors` from this process's memory. The data stays in the files."""
        for file in {id(file): file for file in map(self.file_of, tensors) if file is not None}.values():
            file.madvise(mmap.MADV_DONTNEED)

    def borrow(self, tensors: Iterable[Tensor]) -> "Loan":
        """Starts asynchronous reads of those `tensors` that are file-backed."""
        by_file: dict[int, list[Tensor]] = {}
        for tensor in dict.fromkeys(map(local, tensors)):
            if self.file_of(tensor) is not None:
                by_file.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
        return Loan(self, [self._read(self._files[address], views) for address, views in by_file.items()])

    def _read(self, file: _File, views: list[Tensor]) -> tuple[Path, int, Tensor, list[Tensor]]:
        starts = [int(view.storage_offset()) * view.element_size() for view in views]
        start = min(starts) // self._unit * self._unit
        stop = self._aligned(max(first + view.nbytes for first, view in zip(starts, views, strict=True)))
        buffer = torch.empty(stop - start, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)
        self.reads.start("async_pread", buffer, file.path, start)
        return file.path, start, buffer, views

    def _aligned(self, size: int) -> int:
        return -(-size // self._unit) * self._unit


class Loan:
    def __init__(self, swap: Swap, parts: list[tuple[Path, int, Tensor, list[Tensor]]]) -> None:
        self._swap = swap
        self._parts = parts
        self._at_rest: list[tuple[Tensor, Tensor]] = []

    def take(self) -> None:
        """Waits for the reads, and points the tensors at the buffers."""
        self._swap.reads.wait()
        for _, start, buffer, views in self._parts:
            for view in views:
                self._at_rest.append((view, view.data))
                first = int(view.storage_offset()) * view.element_size() - start
                view.data = buffer[first : first + view.nbytes].view(view.dtype).view(view.shape)

    def release(self, changed: bool) -> None:
        """Points the tensors back at their files. If `changed`, those are current only after `swap.writes.wait()`."""
        if changed:
            self._swap.writes.wait()  # Limits pending writes to one loan's buffers.
            for path, start, buffer, _ in self._parts:
                self._swap.writes.start("async_pwrite", buffer, path, start)
        for view, data in self._at_rest:
            view.data = data
        self._parts = []
        self._at_rest = []


class _Queue:
    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self._buffers: list[Tensor] = []

    def start(self, operation: str, buffer: Tensor, path: Path, offset: int) -> None:
        if getattr(self.handle, operation)(buffer, str(path), offset) < 0:
            raise ShardError(f"offload.nvme_path: {operation} failed on {path}. Is the file still there?")
        self._buffers.append(buffer)

    def wait(self) -> None:
        buffers = self._buffers
        self._buffers = []
        if buffers and self.handle.wait() != len(buffers):
            raise ShardError("offload.nvme_path: the disk failed to read or write a swap file.")


def folder_problem(root: Path, needed: int) -> str | None:
    """Returns why `root` cannot hold `needed` bytes of swap files, as a clause with its fix, or None if it can."""
    if not root.is_dir():
        return "there is no such folder. Make it, on each node"
    try:
        with tempfile.NamedTemporaryFile(dir=root) as trial:
            try:
                os.close(os.open(trial.name, os.O_RDONLY | os.O_DIRECT))
            except OSError:
                return "its filesystem has no direct I/O. Choose a folder on a local disk"
    except OSError as error:
        return f"cannot write there ({error.strerror}). Choose another folder"
    if needed > (free := shutil.disk_usage(root).free):
        return f"this node's ranks need {format_bytes(needed)}, and {format_bytes(free)} are free. Choose a larger disk"
    return None
