"""Turns the values that a step has reduced its micro-batches to into the whole batch's."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Term:
    """How one summand of a value came about."""

    kind: str
    """A "mean", "sum", "max" or "min" over the batch; "bent": a function of one that is not linear; "unclear": one
    times a number that may or may not be a count; or "row": the only row, without its dimension."""
    count: Tensor | float | None = None
    """What a mean is over, where that is not the rows. For a sum, its value before any scaling or clamping."""
    counts_labels: bool = False
    shape: tuple[int, ...] = ()
    """Of what a sum is over."""
    is_guess: bool = False

    def weight(self, rows: int) -> float:
        return float(rows if self.count is None or self.kind == "sum" else self.count)


Terms = tuple[Term, ...]


class Index(int):
    """A step's `batch_idx`. If the step hands it back, it is not to be taken for a number of rows."""


@dataclass(frozen=True)
class Reduced:
    """A value of one micro-batch that has no rows."""

    value: Any
    terms: Terms = ()

    @property
    def leading(self) -> Term:
        return max(self.terms, key=lambda term: (term.counts_labels, term.kind != "sum"), default=Term("mean"))


def combine(parts: Sequence[Reduced], rows: Sequence[int], otherwise: str = "mean") -> Any:
    """`otherwise` is the reduction for a value whose origin was not seen."""
    values, first = [part.value for part in parts], parts[0].value
    kinds = {part.leading.kind if part.terms else None for part in parts}
    if isinstance(first, Index):
        return int(first)
    if len(values) == 1:
        return first
    if not isinstance(first, Tensor) and kinds != {"sum"} and values == list(rows):
        return sum(values)
    if not isinstance(first, Tensor) and None in kinds and len(set(values)) == 1:
        return first
    kind = kinds.pop() if len(kinds) == 1 else None
    if kind == "row":
        return torch.stack(values)
    if (kind or otherwise) in ("sum", "max", "min"):
        extremes = (torch.maximum, torch.minimum) if isinstance(first, Tensor) else (max, min)
        pairwise: Any = dict(zip(("sum", "max", "min"), (operator.add, *extremes), strict=True))[kind or otherwise]
        return functools.reduce(pairwise, values)
    weights = [part.leading.weight(count) for part, count in zip(parts, rows, strict=True)]
    total = sum(weights)  # A mean over nothing is NaN, and has no weight.
    shares = [value * (weight / total) for value, weight in zip(values, weights, strict=True) if weight]
    return sum(shares) if shares else first


def flaw_of(losses: Sequence[Reduced], rows: Sequence[int]) -> str | None:
    """Why no known weighting of these losses gives the whole batch's, if so."""
    terms = [term for loss in losses for term in loss.terms]
    kinds = {term.kind for term in terms} - {"row"}
    if "unclear" in kinds or any(term.is_guess for term in terms):
        return "is scaled by a number that may or may not grow with the batch"
    if kinds - {"mean", "sum"}:
        return "is neither a mean nor a sum over the batch"
    if len(kinds) > 1:
        return "adds a sum to a mean"
    if kinds == {"mean"} and len({len(loss.terms) for loss in losses}) == 1:
        leading = [loss.leading.weight(count) for loss, count in zip(losses, rows, strict=True)]
        for column in zip(*(loss.terms for loss in losses), strict=True):
            own = [term.weight(count) for term, count in zip(column, rows, strict=True)]
            shares = zip(own, leading, strict=True)
            alike = all(math.isclose(a * sum(leading), b * sum(own), rel_tol=1e-5) for a, b in shares)
            # A mean over as many elements for unequal numbers of rows is not over the batch.
            if not alike and not (len(set(own)) == 1 and len(set(rows)) > 1):
                return "adds means over different counts, such as of labels and of rows"
    return None
