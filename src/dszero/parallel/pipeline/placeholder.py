"""Provides placeholders for values on other pipeline stages, so that user code between the layers can run."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from dszero.errors import PipelineError
from dszero.utils.data_assignment import WithoutStorage

aten = torch.ops.aten
_WITHOUT_VALUES = {
    aten.empty_like, aten.full_like, aten.ones_like, aten.rand_like, aten.randint_like, aten.randn_like,
    aten.zeros_like, aten.new_empty, aten.new_empty_strided, aten.new_full, aten.new_ones, aten.new_zeros,
}  # fmt: skip
PLAIN = (type(None), bool, int, float, str, torch.dtype)


class Placeholder(WithoutStorage):
    """A tensor with a shape but no data. Ops on it return placeholders and compute nothing."""

    origin: str

    @staticmethod
    def __new__(cls: type["Placeholder"], like: Tensor, device: torch.device, origin: str) -> "Placeholder":
        self = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=device)
        self.origin = origin
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = dict(kwargs or {})
        first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        # Under inference mode, ops such as `mask.to(hidden)` arrive undecomposed, though they only read a dtype.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        device = kwargs.get("device") or first.device
        if func.overloadpacket in _WITHOUT_VALUES:
            return func(_on_meta(first), *args[1:], **{**kwargs, "device": device})
        if func._schema.is_mutable:
            target = kwargs.get("out", args[0])
            if not all(isinstance(each, cls) for each in tree_leaves(target)):
                refuse(first, "is written into another tensor")
            if torch.Tag.inplace_view not in func.tags:
                return target
        if "device" in kwargs:
            kwargs["device"] = "meta"
        try:
            result = func(*tree_map_only(Tensor, _on_meta, args), **tree_map_only(Tensor, _on_meta, kwargs))
        except (NotImplementedError, RuntimeError):
            refuse(first, f"is needed by `{func.overloadpacket.__name__}`")
        if func._schema.is_mutable:  # Such as `squeeze_`.
            refuse(first, "changes its shape in place")
        return tree_map_only(Tensor, lambda each: cls(each, device, first.origin), result)

    def before_becoming_data(self, target: Tensor) -> NoReturn:
        refuse(self, "is assigned to `.data`")

    def tolist(self) -> NoReturn:
        refuse(self, "is read")

    def numpy(self, *, force: bool = False) -> NoReturn:
        refuse(self, "is read")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Placeholder(shape={tuple(self.shape)}, for {self.origin})"

    def become(self, value: Tensor) -> None:
        """Swaps in `value`, consuming it, so that existing references see it: `x + block(x)` uses `x` again."""
        self.__class__ = Tensor  # type: ignore[assignment]
        value.__class__ = Placeholder
        vars(value)["origin"] = vars(self).pop("origin")
        torch._C._swap_tensor_impl(self, value)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def refuse(placeholder: Placeholder, use: str) -> NoReturn:
    raise PipelineError(
        f"A value from {placeholder.origin} {use} on a stage of the pipeline that does not have it. Only the first "
        "argument of a layer, and what the layer before it returned, reach the next stage. For a skip connection "
        "or an auxiliary loss, pass the value from layer to layer in a tuple, or keep its layers in one inner list of "
        "pipeline_layers(). List a weight in each layer that uses it."
    )


def require_values(tree: Any, use: str) -> None:
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Placeholder):
            refuse(leaf, use)


@dataclass(frozen=True)
class _Form:
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_cpu: bool


@dataclass(frozen=True)
class Outline:
    """The structure, shapes and dtypes of a value, from which a later stage builds placeholders."""

    structure: TreeSpec
    leaves: tuple[Any, ...]

    @classmethod
    def of(cls, value: Any) -> "Outline":
        leaves, structure = tree_flatten(value)
        return cls(structure, tuple(map(_outline_of, leaves)))

    def fill(self, device: torch.device, origin: str, known: dict[int, Tensor] | None = None) -> Any:
        """Rebuilds the value with placeholders. `known` maps leaf indices to real tensors to use instead."""
        leaves = [
            placeholder_for(leaf.shape, leaf.dtype, torch.device("cpu") if leaf.is_cpu else device, origin)
            if isinstance(leaf, _Form)
            else leaf
            for leaf in self.leaves
        ]
        return tree_unflatten([(known or {}).get(place, leaf) for place, leaf in enumerate(leaves)], self.structure)


def _outline_of(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return _Form(tuple(leaf.shape), leaf.dtype, leaf.is_cpu)
    return leaf if isinstance(leaf, PLAIN) else _Form((), torch.float32, True)  # E.g. a cache, which is not sent.


def placeholder_for(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, origin: str) -> Placeholder:
    return Placeholder(torch.empty(shape, dtype=dtype, device="meta"), device, origin)
