"""Provides placeholders for values on other pipeline stages, so that user code between the layers can run."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten
from typing_extensions import override

from dszero.errors import PipelineError
from dszero.utils.valueless import Valueless

aten = torch.ops.aten
_WITHOUT_VALUES = {
    aten.empty_like, aten.full_like, aten.ones_like, aten.rand_like, aten.randint_like, aten.randn_like,
    aten.zeros_like, aten.new_empty, aten.new_empty_strided, aten.new_full, aten.new_ones, aten.new_zeros,
}  # fmt: skip
PLAIN = (type(None), bool, int, float, str, torch.dtype)


class Placeholder(Valueless):
    """Stands for a value of another stage."""

    with_plain_results = _WITHOUT_VALUES

    @override
    def refuse(self, use: str) -> NoReturn:
        refuse(self, use)

    def become(self, value: Tensor) -> None:
        """Swaps in `value`, consuming it, so that existing references see it: `x + block(x)` uses `x` again."""
        self.__class__ = Tensor  # type: ignore[assignment]
        value.__class__ = Placeholder
        vars(value)["origin"] = vars(self).pop("origin")
        torch._C._swap_tensor_impl(self, value)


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
