"""Follows how a step reduces a micro-batch to its loss and its other results.

A mean over counted labels must be weighted by their number, which only the loss function knows: the step may have
masked or shifted them. What cannot be told is marked as such, and a loss with such a mark is refused.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dszero.trainer.pipeline.callers import caller, is_written_out
from dszero.trainer.pipeline.combining import Term, Terms

_KEEPING = {
    "clone", "contiguous", "cpu", "detach", "double", "flatten", "float", "int", "item", "long", "nan_to_num", "neg",
    "reshape", "squeeze", "to", "type", "type_as", "unsqueeze", "view",
}  # fmt: skip
_WITHOUT_VALUES = {
    "bool", "dim", "format", "get", "len", "new_zeros", "numel", "ones_like", "repr", "size", "zeros_like",
}  # fmt: skip
_ADDING = {"add", "iadd", "radd", "sub", "isub", "rsub"}
_MULTIPLYING = {"mul", "imul", "rmul"}
_DIVIDING = {"div", "divide", "idiv", "itruediv", "truediv", "true_divide"}
_REDUCING = {
    **dict.fromkeys(("mean", "nanmean"), "mean"),
    **dict.fromkeys(("sum", "nansum", "count_nonzero"), "sum"),
    **dict.fromkeys(("max", "amax"), "max"),
    **dict.fromkeys(("min", "amin"), "min"),
    **dict.fromkeys(("std", "var", "median", "logsumexp", "prod"), "bent"),
}
_NORMS = {"norm", "linalg_norm", "linalg_vector_norm"}


class Reductions(TorchFunctionMode):
    """Active in the step of one micro-batch, apart from the insides of all layers but the last."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows
        self._known: dict[int, tuple[Any, Terms]] = {}
        self._read: dict[float, Terms] = {}
        """The numbers that have left their tensors. What Python then does with them cannot be seen."""

    def terms_of(self, value: Any) -> Terms:
        """For a result of the step."""
        if isinstance(value, Tensor):
            return self._of(value)
        if id(value) in self._known or not isinstance(value, int | float):
            return self._of(value)
        if isinstance(value, int):
            return self._read.get(value, ())
        is_total = any(value == number * self._rows and terms[0].kind == "mean" for number, terms in self._read.items())
        return (Term("sum"),) * is_total

    def _of(self, value: Any) -> Terms:
        return self._known.get(id(value), (None, ()))[1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "").strip("_")
        if args and isinstance(result, Tensor | int | float) and name not in _WITHOUT_VALUES:
            terms = self._follow(func, name, args, kwargs or {}, result)
            # A metric's last sum is over its classes.
            if terms and not caller().f_globals.get("__name__", "").startswith("torchmetrics."):
                if not isinstance(result, Tensor):
                    self._read[result] = terms
                if not isinstance(result, int):  # Equal integers are one object.
                    self._known[id(result)] = result, terms
        return result

    def _follow(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> Terms:
        if name == "stack":
            return self._of_summands(args[0])
        first, other = args[0], args[1] if len(args) > 1 else None
        if not isinstance(first, Tensor):
            return ()
        own, theirs = self._of(first), self._of(other)
        if "reduction" in kwargs and isinstance(other, Tensor):
            return _of_loss(func, args, kwargs, result)
        is_row = "row" in {term.kind for term in own + theirs}
        if (name in _REDUCING and not isinstance(other, Tensor)) or name in _NORMS:
            if own and not is_row:  # Of several reduced values, which are as many for any batch.
                return own if _REDUCING.get(name) in ("mean", "sum") else _marked(own, "bent")
            return _of_reduction(name, args, kwargs, result)
        if name in ("bincount", "histc"):
            return (Term("sum"),)
        if (
            name == "squeeze"
            and self._rows == 1
            and first.shape[:1] == (1,)
            and other in (None, 0)
            and "dim" not in kwargs
        ):
            return own or (Term("row"),)
        if not own + theirs or name in _KEEPING:
            return own
        if is_row:
            return own or theirs
        if isinstance(result, Tensor) and result.numel() > (first if own else other).numel():  # type: ignore[union-attr]
            return ()  # Spread over the rows again, as in `weights / weights.sum()`.
        return self._of_arithmetic(name, first, other)

    def _of_arithmetic(self, name: str, first: Tensor, other: Any) -> Terms:
        own, theirs = self._of(first), self._of(other)
        if name in _ADDING:
            return self._of_summands([first, other])
        if name in ("clamp", "clamp_min", "clip") and _are_sums(own) and not first.requires_grad:
            return own  # A count that is kept from being 0.
        if name in _DIVIDING and _are_sums(own) and len(theirs) == 1 and _are_sums(theirs) and not _trains(other):
            return (Term("mean", theirs[0].count, counts_labels=True),)
        if name in _MULTIPLYING and not (own and theirs):
            return self._scaled(own or theirs, other if own else first, divides=False)
        if name in _DIVIDING and not theirs:
            return self._scaled(own, other, divides=True)
        return _marked(own or theirs, "bent")

    def _scaled(self, terms: Terms, number: Any, divides: bool) -> Terms:
        """A number is a count if it is one of the step's sizes, and a constant if it stands in the step's code."""
        is_number = isinstance(number, int | float)
        is_literal = is_number and is_written_out(number)
        if not _are_sums(terms):
            is_total = not divides and type(number) is int and number == self._rows and not is_literal
            return (Term("sum", is_guess=True),) if is_total and len(terms) == 1 and terms[0].kind == "mean" else terms
        if not is_number or not number:
            return _marked(terms, "unclear")
        sizes = {size for term in terms for size in itertools.accumulate(term.shape, operator.mul)}
        counted = {count for count, own in self._read.items() if _are_sums(own)}
        divisor = number if divides else 1 / number
        count = next((n for n in (*counted, self._rows, *sizes) if math.isclose(n, divisor, abs_tol=1e-4)), None)
        if count is not None and not is_literal and (divides or count != 1):
            return (Term("mean", count, counts_labels=count in counted),)
        return terms if is_literal and (count is None or number == 1) else _marked(terms, "unclear")

    def _of_summands(self, summands: Sequence[Any]) -> Terms:
        if not any(map(self._of, summands)):
            return ()
        # What was reduced inside a layer, such as an auxiliary loss, is taken for a mean over the rows.
        return tuple(term for each in summands for term in self._of(each) or (Term("mean"),) * _trains(each))


def _of_reduction(name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> Terms:
    """None for one that leaves the rows as they are."""
    first, place = args[0], 2 if name in _NORMS else 1
    dims = kwargs.get("dim", kwargs.get("axis", args[place] if len(args) > place else None))
    dims = dims if isinstance(dims, list | tuple) else [dims or 0]
    if first.ndim and dims and not any(dim % first.ndim == 0 for dim in dims):
        return ()
    if (kind := _REDUCING.get(name, "bent")) == "mean":
        is_partial = name == "nanmean" and result.numel() == 1
        return (Term(kind, (~first.isnan()).sum() if is_partial else first.numel(), counts_labels=is_partial),)
    return (Term(kind, result if kind == "sum" else None, shape=first.shape),)


def _of_loss(func: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> Terms:
    if kwargs["reduction"] != "mean":
        known = {"sum": (Term("sum", result, shape=args[1].shape),), "batchmean": (Term("mean"),)}
        return known.get(kwargs["reduction"], ())
    if func not in (F.cross_entropy, F.nll_loss) or args[1].is_floating_point():
        return (Term("mean", args[0].numel()),)
    labels, weights = args[1], kwargs.get("weight")
    counted = labels != kwargs["ignore_index"]
    if weights is not None:
        counted = torch.where(counted, weights.detach()[labels * counted], 0)
    return (Term("mean", counted.sum(), counts_labels=True),)


def _marked(terms: Terms, kind: str) -> Terms:
    return tuple(
        dataclasses.replace(term, kind=kind, count=None if term.kind == "sum" else term.count) for term in terms
    )


def _are_sums(terms: Terms) -> bool:
    return {term.kind for term in terms} == {"sum"}


def _trains(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad
