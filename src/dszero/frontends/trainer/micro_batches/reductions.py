"""Reductions whose result on the whole batch can be computed exactly from their results on the micro-batches."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_FOLDS: dict[str, Any] = {
    **dict.fromkeys(("sum", "nansum", "count_nonzero"), torch.add),
    **dict.fromkeys(("max", "amax", "any", "is_any_true"), torch.maximum),
    **dict.fromkeys(("min", "amin", "all", "is_all_true"), torch.minimum),
    "prod": torch.mul,
    "logsumexp": torch.logaddexp,
}
_NORMS = ("norm", "linalg_norm", "linalg_vector_norm")


@dataclass(frozen=True)
class Partial:
    """One micro-batch's result of a reduction."""

    kind: str
    value: Tensor
    size: int
    """Number of input elements."""
    count: Tensor | float = 1.0
    """Denominator of a mean."""
    extra: Any = None
    """For a norm, its order. For a variance, the mean and Bessel's correction."""
    is_loss_function: bool = False

    @property
    def is_linear(self) -> bool:
        return self.kind in ("mean", "sum")

    def detached(self) -> "Partial":
        return dataclasses.replace(self, value=self.value.detach().clone())


def partial_of(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor) -> Partial | None:
    """Returns the call's `Partial`, or None unless it is a known reduction that may reduce the batch dimension."""
    if not args or not isinstance(first := args[0], Tensor):
        return None
    if len(args) > 1 and isinstance(args[1], Tensor):
        return _of_loss_function(func, first, args[1], kwargs, result)
    size = first.numel()
    place = 2 if name in _NORMS else 1
    dims = kwargs.get("dim", kwargs.get("axis", args[place] if len(args) > place else None))
    if name in _FOLDS:
        return Partial("sum" if _FOLDS[name] is torch.add else name, result, size)
    if name == "mean":
        return Partial("mean", result, size, size / max(result.numel(), 1))
    if name == "nanmean" and result.numel() == 1:  # Count on the host: at count 0 its backward gives NaN.
        return Partial("mean", result, size, float((~first.isnan()).sum()))
    if name in _NORMS and dims is None:
        order = kwargs.get("p", kwargs.get("ord", args[1] if len(args) > 1 else None))
        is_flat = order in (None, "fro") or (name != "linalg_norm" and order != "nuc" and order > 0)
        return Partial("norm", result, size, extra=2 if order in (None, "fro") else order) if is_flat else None
    if name in ("var", "std") and dims is None:
        correction = kwargs.get("correction", int(kwargs.get("unbiased", True)))
        variance, mean = torch.var_mean(first.detach(), correction=0)
        return Partial(name, variance, size, size, (mean, correction))
    return None


def includes_first_dimension(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Returns whether a call of `sum` or `mean` reduces dimension 0."""
    dims = kwargs.get("dim", kwargs.get("axis", args[1] if len(args) > 1 else None))
    dims = dims if isinstance(dims, list | tuple) else [dims or 0]
    return not dims or any(dim % max(args[0].ndim, 1) == 0 for dim in dims)


def _of_loss_function(func: Any, first: Tensor, labels: Tensor, kwargs: Any, result: Tensor) -> Partial | None:
    reduction = kwargs.get("reduction")
    count = float(max(first.numel(), labels.numel()))
    if reduction not in ("mean", "sum", "batchmean") or kwargs.get("size_average") is not None:
        return None
    weights = kwargs.get("weight")
    if func in (F.cross_entropy, F.nll_loss) and not labels.is_floating_point() and reduction == "mean":
        counted = labels != kwargs["ignore_index"]
        total = counted.sum() if weights is None else float((weights.detach()[labels * counted] * counted).sum())
        return Partial("mean", result, first.numel(), total, is_loss_function=True)
    if func in (F.mse_loss, F.l1_loss) and weights is not None:
        count = float(weights.sum())
    elif reduction == "batchmean" or func is F.ctc_loss:
        count = float(first.shape[func is F.ctc_loss])
    if reduction == "sum":
        return Partial("sum", result, first.numel(), is_loss_function=True)
    return Partial("mean", result, first.numel(), count, is_loss_function=True)


def total_count(parts: Sequence[Partial]) -> Tensor | float:
    return sum(part.count for part in parts) if parts[0].kind == "mean" else 1.0


def combine(parts: Sequence[Partial]) -> Tensor:
    first = parts[0]
    values = [part.value for part in parts]
    if first.kind in _FOLDS and first.kind != "sum":
        return functools.reduce(_FOLDS[first.kind], values).clone()
    if not first.value.is_floating_point():
        return torch.stack(values).sum(0).to(first.value.dtype)
    values = [value.double() for value in values]
    if first.kind == "norm":
        result = torch.linalg.vector_norm(torch.stack(values), first.extra, dim=0)
    elif first.kind in ("var", "std"):
        size = sum(part.size for part in parts)
        filled = [
            (value, part.extra[0].double(), part.size) for value, part in zip(values, parts, strict=True) if part.size
        ]
        mean = sum(own * count for _, own, count in filled) / max(size, 1)
        squares = sum(
            ((value + (own - mean) ** 2) * count for value, own, count in filled), torch.zeros_like(values[0])
        )
        variance = squares / (size - first.extra[1]) if size > first.extra[1] else squares * math.nan
        result = variance.sqrt() if first.kind == "std" else variance
    else:
        result = sum(map(weighted, values, parts)) / total_count(parts)
    return result.to(first.value.dtype)


def weighted(value: Tensor, part: Partial) -> Tensor:
    """Returns `value` times its count. An empty mean is NaN, and contributes 0."""
    if isinstance(part.count, Tensor):
        return torch.where(part.count > 0, value, 0) * part.count
    return value * part.count if part.count else torch.zeros_like(value)
