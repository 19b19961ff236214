"""A tensor that stays in its checkpoint until it is used."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class StoredTensor(Tensor):
    """Lets each rank read only its own slice. To any other use, it is the whole tensor, read at that moment."""

    _read: Callable[[slice], Tensor]
    _value: Tensor | None

    @staticmethod
    def __new__(
        cls: type["StoredTensor"], read: Callable[[slice], Tensor], shape: Sequence[int], dtype: torch.dtype
    ) -> "StoredTensor":
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        self._read, self._value = read, None
        return self

    def read_slice(self, part: slice) -> Tensor:
        """A part of the flattened tensor."""
        return self._read(part) if self._value is None else self._value.view(-1)[part]

    def read(self) -> Tensor:
        return self.read_slice(slice(0, self.numel())).view(self.shape)

    def _kept(self) -> Tensor:
        self._value = self.read()
        return self._value

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # An edit in place, also through a view, must be there at the next read. Loading a weight keeps nothing.
        loads = func is torch.ops.aten.copy_.default and not isinstance(args[0], cls)
        may_edit = (func._schema.is_mutable or func.is_view) and not loads
        args, kwargs = tree_map_only(cls, cls._kept if may_edit else cls.read, (args, kwargs or {}))
        return func(*args, **kwargs)

    def numpy(self, *, force: bool = False) -> Any:
        return self._kept().numpy(force=force)

    def tolist(self) -> Any:
        return self.read().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StoredTensor(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.read().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().clone().__reduce_ex__(protocol)


def in_memory(tensor: Tensor) -> Tensor:
    return tensor.read() if isinstance(tensor, StoredTensor) else tensor


def read_across(pieces: Sequence[tuple[int, int, Callable[[], Tensor]]], part: slice, dtype: torch.dtype) -> Tensor:
    """`part` of a flat tensor that lies in pieces, each given by its start, its length and a function to read it."""
    needed = [(start, size, read) for start, size, read in pieces if start < part.stop and start + size > part.start]
    if len(needed) == 1 and needed[0][:2] == (part.start, part.stop - part.start):
        return needed[0][2]()
    result = torch.empty(part.stop - part.start, dtype=dtype, device="cpu")
    for start, size, read in needed:
        first, last = max(start, part.start), min(start + size, part.stop)
        result[first - part.start : last - part.start] = read()[first - start : last - start]
    return result
