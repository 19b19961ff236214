"""Follows how a step reduces its values to scalars, so that those of micro-batches combine to the whole batch's.

A mean over counted labels must be weighted by their number, which only the loss function knows: the step may have
masked or shifted them.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_KEEPING = {
    "clone", "contiguous", "cpu", "detach", "double", "float", "item", "neg", "reshape", "squeeze", "to", "type_as",
    "unsqueeze", "view",
}  # fmt: skip
_ADDING = {"add", "iadd", "radd", "sub", "isub", "rsub"}
_MULTIPLYING = {"mul", "imul", "rmul"}
_DIVIDING = {"div", "divide", "idiv", "itruediv", "truediv", "true_divide"}
_BENDING = {"exp", "log", "log10", "log1p", "log2", "pow", "rdiv", "reciprocal", "rsqrt", "sqrt", "square"}


@dataclass(frozen=True)
class Term:
    """One summand of a scalar."""

    kind: str
    """A "mean", a "sum", a "max", a "min", or "bent": a function of one of these that is not linear."""
    count: Tensor | float | None = None
    """What a mean is over. None for the rows."""
    counts_labels: bool = False
    shape: tuple[int, ...] = ()
    """Of what a sum is over."""


Terms = tuple[Term, ...]


class Index(int):
    """A step's `batch_idx`. If the step hands it back, it is not to be taken for a number of rows."""


@dataclass(frozen=True)
class Scalar:
    """A value of one micro-batch."""

    value: Any
    terms: Terms = ()

    @property
    def leading(self) -> Term:
        return max(self.terms, key=lambda term: (term.counts_labels, term.kind == "mean"), default=Term("mean"))


def weight_of(term: Term, rows: int) -> float:
    return float(rows if term.count is None else term.count)


def combine(scalars: Sequence[Scalar], rows: Sequence[int], otherwise: str = "mean") -> Any:
    """The whole batch's value. `otherwise` is the reduction for one whose origin was not seen."""
    values, first = [scalar.value for scalar in scalars], scalars[0]
    kind = first.leading.kind if first.terms else otherwise
    if len(values) == 1 and not isinstance(first.value, Index):
        return first.value
    if not first.terms and not isinstance(first.value, Tensor):
        if isinstance(first.value, Index):
            return int(first.value)
        if values == list(rows):
            return sum(values)
        if len(set(values)) == 1:
            return first.value
    if kind in ("sum", "max", "min"):
        return {"sum": sum, "max": max, "min": min}[kind](values)  # type: ignore[operator]
    weights = [weight_of(scalar.leading, count) for scalar, count in zip(scalars, rows, strict=True)]
    total = sum(weights)  # A mean over nothing is NaN, and has no weight.
    parts = [value * (weight / total) for value, weight in zip(values, weights, strict=True) if weight]
    return sum(parts) if parts else first.value


def flaw_of(losses: Sequence[Scalar], rows: Sequence[int]) -> str | None:
    """Why no weighting of these losses gives the whole batch's, if so."""
    kinds = {term.kind for loss in losses for term in loss.terms}
    if kinds - {"mean", "sum"}:
        return "is neither a mean nor a sum over the batch"
    if len(kinds) > 1:
        return "adds a sum to a mean"
    if kinds == {"mean"} and len({len(loss.terms) for loss in losses}) == 1:
        leading = [weight_of(loss.leading, count) for loss, count in zip(losses, rows, strict=True)]
        for terms in zip(*(loss.terms for loss in losses), strict=True):
            own = [weight_of(term, count) for term, count in zip(terms, rows, strict=True)]
            shares = zip(own, leading, strict=True)
            alike = all(math.isclose(a * sum(leading), b * sum(own), rel_tol=1e-5) for a, b in shares)
            # A mean over as many elements for unequal numbers of rows is not over the batch.
            if not alike and not (len(set(own)) == 1 and len(set(rows)) > 1):
                return "adds means over different counts, such as of labels and of rows"
    return None


class Reductions(TorchFunctionMode):
    """Active from the last layer to the end of the step, for one micro-batch."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows
        self._known: dict[int, tuple[Any, Terms]] = {}
        self._counted: set[int] = set()
        """The integers that were read from tensors. Unlike floats, equal ones are one object."""

    def terms_of(self, value: Any) -> Terms:
        return self._known.get(id(value), (None, ()))[1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        if name in ("item", "int") and isinstance(result, int):
            self._counted.add(result)
            return result
        is_scalar = result.numel() == 1 or name == "stack" if isinstance(result, Tensor) else type(result) is float
        if is_scalar and args and (terms := self._follow(func, name, args, kwargs or {})):
            self._known[id(result)] = result, terms
        return result

    def _follow(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Terms:
        first, own = args[0], self.terms_of(args[0])
        if name == "stack":
            return self._of_summands(first)
        if name in _ADDING:
            return self._of_summands(args[:2])
        if not isinstance(first, Tensor):
            return ()
        if "reduction" in kwargs:
            return _of_loss(func, args, kwargs)
        if name in ("mean", "sum", "max", "min"):
            return own or (Term(name, first.numel() if name == "mean" else None, shape=first.shape),) * bool(first.ndim)
        other = args[1] if len(args) > 1 else None
        theirs = self.terms_of(other)
        if name in _DIVIDING and {term.kind for term in own} == {"sum"} and self._is_count(other, own):
            return (Term("mean", other, isinstance(other, Tensor)),)
        if name in _KEEPING or (name in _DIVIDING and not theirs) or (name in _MULTIPLYING and not (own and theirs)):
            return own or theirs * (name in _MULTIPLYING)
        if name in _BENDING | _MULTIPLYING | _DIVIDING and (own or theirs):
            return tuple(Term("bent", term.count) for term in own or theirs)
        return ()

    def _is_count(self, divisor: Any, sums: Terms) -> bool:
        """Whether dividing by it makes a mean of a sum. Any other number is taken for a constant."""
        if isinstance(divisor, Tensor):
            return not divisor.requires_grad
        sizes = {size for term in sums for size in itertools.accumulate(term.shape, operator.mul)}
        return bool(self.terms_of(divisor)) or divisor in {self._rows, *sizes, *self._counted}

    def _of_summands(self, summands: Sequence[Any]) -> Terms:
        if not any(map(self.terms_of, summands)):
            return ()
        # What was reduced before the last layer, such as an auxiliary loss, is taken for a mean over the rows.
        unseen = [(Term("mean"),) * (isinstance(each, Tensor) and each.requires_grad) for each in summands]
        return tuple(
            term for each, guess in zip(summands, unseen, strict=True) for term in self.terms_of(each) or guess
        )


def _of_loss(func: Any, args: Any, kwargs: dict[str, Any]) -> Terms:
    if kwargs["reduction"] != "mean":
        return {"sum": (Term("sum", shape=args[1].shape),), "batchmean": (Term("mean"),)}.get(kwargs["reduction"], ())
    if func not in (F.cross_entropy, F.nll_loss) or args[1].is_floating_point():
        return (Term("mean", args[0].numel()),)
    labels, weights = args[1], kwargs.get("weight")
    counted = labels != kwargs["ignore_index"]
    if weights is not None:
        counted = torch.where(counted, weights.detach()[labels * counted], 0)
    return (Term("mean", counted.sum(), counts_labels=True),)
