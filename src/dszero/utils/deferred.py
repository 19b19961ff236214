"""Tensors whose values are loaded only by a rank that uses them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dszero.utils.data_assignment import WithoutStorage

aten = torch.ops.aten
_COPIES = {aten._to_copy, aten.clone, aten.detach}


class LazyTensor(WithoutStorage):
    """Reads its values for each use, and keeps them once they may be edited."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _value: Tensor | None = None

    def read(self) -> Tensor:
        raise NotImplementedError

    def _kept(self) -> Tensor:
        if self._value is None:
            self._value = self.read()
        return self._value

    def before_becoming_data(self, target: Tensor) -> None:
        value = self._kept()
        with torch._C._DisableTorchDispatch():
            self.set_(value)  # type: ignore[call-overload]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)


class DeferredTensor(LazyTensor):
    """Stays unloaded through the copies and casts of an optimizer's `load_state_dict`. Any other op loads it."""

    _load: Callable[[], Tensor]

    @staticmethod
    def __new__(
        cls: type["DeferredTensor"], load: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: Any
    ) -> "DeferredTensor":
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self._load = load
        return self

    def read(self) -> Tensor:
        return self._load() if self._value is None else self._value

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.overloadpacket in _COPIES and (source := args[0])._value is None:
            dtype = kwargs.get("dtype") or source.dtype
            device = kwargs.get("device") or source.device
            return cls(lambda: source._load().to(device, dtype), source.shape, dtype, device)
        return func(*tree_map_only(cls, cls._kept, args), **tree_map_only(cls, cls._kept, kwargs))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()
