"""A tensor that has a shape but no values, and that spreads to all that is computed from it."""

from collections.abc import Collection
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from dszero.utils.data_assignment import WithoutStorage


class Valueless(WithoutStorage):
    """Ops on it compute nothing. One that would need its values calls `refuse`."""

    with_plain_results: ClassVar[Collection[Any]] = ()
    """The ops that read only the shape and dtype, and should return an ordinary tensor."""
    origin: str

    @staticmethod
    def __new__(cls: type[Any], like: Tensor, device: torch.device, origin: str) -> Any:
        self = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=device)
        self.origin = origin
        return self

    def refuse(self, use: str) -> NoReturn:
        raise NotImplementedError

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = dict(kwargs or {})
        first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        # Under inference mode, ops such as `mask.to(hidden)` arrive undecomposed, though they only read a dtype.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        device = kwargs.get("device") or first.device
        if func.overloadpacket in cls.with_plain_results:
            return func(_on_meta(first), *args[1:], **{**kwargs, "device": device})
        if func._schema.is_mutable:
            target = kwargs.get("out", args[0])
            if not all(isinstance(each, cls) for each in tree_leaves(target)):
                first.refuse("is written into another tensor")
            if torch.Tag.inplace_view not in func.tags:
                return target if func._schema.returns else None
        if "device" in kwargs:
            kwargs["device"] = "meta"
        try:
            result = func(*tree_map_only(Tensor, _on_meta, args), **tree_map_only(Tensor, _on_meta, kwargs))
        except (NotImplementedError, RuntimeError):
            first.refuse(f"is needed by `{func.overloadpacket.__name__}`")
        if func._schema.is_mutable:  # Such as `squeeze_`.
            first.refuse("changes its shape in place")
        return tree_map_only(Tensor, lambda each: cls(each, device, first.origin), result)

    def before_becoming_data(self, target: Tensor) -> NoReturn:
        self.refuse("is assigned to `.data`")

    def tolist(self) -> NoReturn:
        self.refuse("is read")

    def numpy(self, *, force: bool = False) -> NoReturn:
        self.refuse("is read")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)}, for {self.origin})"


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
