"""A tensor that is read lazily from its checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dszero.utils.deferred import LazyTensor

_ORDINARY = (Tensor, torch.nn.Parameter)


@dataclass(frozen=True)
class Chunk:
    """A contiguous range of a flattened tensor's elements."""

    start: int
    size: int
    fill: Callable[[Tensor, int], Any]
    """Function that fills a tensor with the chunk's elements, starting at the given offset."""


class StoredTensor(LazyTensor):
    """A lazy tensor from which each rank can read just its own shard. Any other use reads the full tensor."""

    _chunks: Sequence[Chunk]

    @staticmethod
    def __new__(
        cls: type["StoredTensor"], chunks: Sequence[Chunk], shape: Sequence[int], dtype: torch.dtype
    ) -> "StoredTensor":
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        self._chunks = chunks
        return self

    def read_slice(self, part: slice) -> Tensor:
        """Reads a slice of the flattened tensor into newly allocated memory."""
        return self._fill(torch.empty(part.stop - part.start, dtype=self.dtype, device="cpu"), part.start)

    def _fill(self, out: Tensor, start: int) -> Tensor:
        if self._value is not None:
            return out.copy_(self._value.view(-1)[start : start + out.numel()])
        for chunk in self._chunks:
            first = max(chunk.start, start)
            last = min(chunk.start + chunk.size, start + out.numel())
            if first < last:
                chunk.fill(out[first - start : last - start], first - chunk.start)
        return out

    def read(self) -> Tensor:
        return self.read_slice(slice(0, self.numel())).view(self.shape)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # In-place edits, also through a view, must persist until the next read. Loading into a weight caches nothing.
        loads = func is torch.ops.aten.copy_.default and not isinstance(args[0], cls)
        if loads and args[0].is_contiguous() and _form(args[0]) == _form(args[1]) and type(args[0]) in _ORDINARY:
            args[1]._fill(args[0].data.view(-1), 0)
            return args[0]
        may_edit = (func._schema.is_mutable or func.is_view) and not loads
        args, kwargs = tree_map_only(cls, cls._kept if may_edit else cls.read, (args, kwargs or {}))
        return func(*args, **kwargs)

    def numpy(self, *, force: bool = False) -> Any:
        return self._kept().numpy(force=force)

    def tolist(self) -> Any:
        return self.read().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.read()


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def in_memory(tensor: Tensor) -> Tensor:
    return tensor.read() if isinstance(tensor, LazyTensor) else tensor
