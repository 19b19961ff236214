"""Computes the gradient of the whole batch's loss, although a pipeline runs each backward before that loss is known.

The loss is a function of sums and means (its terms). Each micro-batch backpropagates its share of the terms, with
factors estimated from the first micro-batch. The whole-batch pass then gives the true factors. If those are a common
multiple of the estimates, scaling all gradients by that multiple is exact.
"""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from dszero.errors import PipelineError
from dszero.frontends.trainer.micro_batches.reductions import Partial, total_count, weighted
from dszero.frontends.trainer.micro_batches.tracing import Trace
from dszero.frontends.trainer.micro_batches.whole_batch import WholeBatch

ADVICE = (
    "Add pipeline_weight(self, batch) to the module, which returns what a micro-batch's loss is a mean over, such as "
    "its number of labels, or 'sum' if the losses add up. Or set pipeline.micro_batches=1."
)


class Weighting:
    def __init__(self, micro_batches: int) -> None:
        self._micro_batches = micro_batches
        self._factors: dict[int, Tensor] = {}
        """Each term's factor per counted element. NaN until some micro-batch has counted an element."""
        self._drift: list[Tensor] = []
        """How far each micro-batch's ratios between terms are from the first one's, where they must not vary."""

    def share(self, loss: Tensor, trace: Trace) -> Tensor | None:
        """Returns the scalar that this micro-batch backpropagates. It does not synchronize with the device."""
        edges = [edge for edge, _ in trace.terms.values()]
        slopes = torch.autograd.grad(loss.sum(), edges, retain_graph=True, allow_unused=True) if edges else []
        terms = [(*term, slope) for term, slope in zip(trace.terms.items(), slopes, strict=True) if slope is not None]
        partials = {name: partial for name, (_, partial), _ in terms}
        proposed = {name: self._proposal(partial, slope, len(terms) == 1) for name, (_, partial), slope in terms}
        factors = self._agree(proposed, list(partials.values())) if len(terms) > 1 else self._fix(proposed)
        shares = [
            (weighted(each.value.double(), each) * factors[name].nan_to_num()).sum() for name, each in partials.items()
        ]
        return torch.stack(shares).sum().float() if shares else None

    def _proposal(self, partial: Partial, slope: Tensor, is_alone: bool) -> Tensor:
        proposed = slope.double() / partial.count / self._micro_batches
        is_usable = proposed.isfinite() & ((proposed != 0) | (not is_alone))
        # A sum contributes even if the step divided it by 0, and any factor works if there is only one term.
        fallback = 1 / max(partial.size, 1) / self._micro_batches
        has_counted = (torch.zeros_like(proposed) + partial.count > 0) & ((partial.value != 0) | is_alone)
        return torch.where(is_usable, proposed, torch.where(has_counted, fallback, math.nan))

    def _fix(self, proposed: dict[int, Tensor]) -> dict[int, Tensor]:
        for name, factor in proposed.items():
            earlier = self._factors.get(name, factor)
            self._factors[name] = torch.where(earlier.isnan(), factor, earlier)
        return self._factors

    def _agree(self, proposed: dict[int, Tensor], partials: list[Partial]) -> dict[int, Tensor]:
        """Keeps the ratios between terms fixed. They may vary, as in mixup, only among means over equal counts."""
        if not (known := [name for name in proposed if name in self._factors]):
            return self._fix(proposed)
        old, new = (torch.cat([each[name].flatten() for name in known]).abs() for each in (self._factors, proposed))
        totals = torch.stack([old + 0 * new, new + 0 * old]).nansum(1)  # Skips factors that are NaN in either.
        own = {name: each * torch.where(totals.all(), totals[0] / totals[1], 1) for name, each in proposed.items()}
        fixed = self._fix(own)
        may_vary = totals.new_full((), all(each.kind == "mean" for each in partials), dtype=torch.bool)
        for each in partials:
            may_vary = may_vary & (each.count == partials[0].count)
        gaps = torch.cat([((own[name] - fixed[name]) / fixed[name]).flatten() for name in own])
        self._drift.append(gaps.nan_to_num().abs().max() * ~may_vary)
        return {name: torch.where(may_vary, own[name], fixed[name]) for name in own}

    def correction(self, loss: Tensor, whole: WholeBatch) -> float:
        """Returns the factor by which all gradients must be multiplied. `loss` is the whole batch's loss."""
        leaves = [*(leaf for leaf, _ in whole.terms.values()), *whole.other_leaves]
        if not loss.requires_grad or not leaves:
            raise _refusal("is neither a mean nor a sum over the batch")
        slopes = torch.autograd.grad(loss.sum(), leaves, retain_graph=True, allow_unused=True)
        terms = {name: slope for name, slope in zip(whole.terms, slopes, strict=False) if slope is not None}
        if any(slope is not None for slope in slopes[len(whole.terms) :]) or terms.keys() != self._factors.keys():
            raise _refusal("is neither a mean nor a sum over the batch, nor a function of such")
        if not terms:
            return 1.0
        true = torch.cat(
            [(each.double() / total_count(whole.terms[name][1])).flatten() for name, each in terms.items()]
        )
        used = torch.cat([self._factors[name].flatten() for name in terms])
        gaps = [((value - taken).abs().max() / value.abs().max()).nan_to_num() for value, taken in whole.opaque]
        doubts = [torch.stack([true.new_zeros(()), *each]).max() for each in (gaps, self._drift)]
        *pairs, (gap, drift) = torch.cat([torch.stack([true, used], 1), torch.stack(doubts)[None]]).tolist()
        pairs = [pair for pair in pairs if not math.isnan(pair[1])]
        leading = max(pairs, key=lambda pair: abs(pair[1]), default=(1.0, 1.0))
        multiple = leading[0] / leading[1] if leading[1] else 1.0
        tolerance = max(1e-5, *(4 * torch.finfo(slope.dtype).eps for slope in terms.values()))
        if math.isfinite(multiple) and not all(math.isclose(a, b * multiple, rel_tol=tolerance) for a, b in pairs):
            is_mixed = len({whole.terms[name][1][0].kind for name in terms}) > 1
            raise _refusal(
                "adds a sum to a mean"
                if is_mixed
                else "adds means over different counts, such as of labels and of rows, or is not linear in them"
            )
        if gap > 10 * tolerance:
            raise _refusal("has a term from an autograd function or a metric that is no mean over the rows")
        if drift > tolerance:
            raise _refusal("adds means over different counts, or weights its terms in another way in each micro-batch")
        return multiple


class DeclaredWeighting:
    """Weights the micro-batch losses by the module's `pipeline_weight` hook."""

    def __init__(self, weights: list[Any]) -> None:
        self.weights = list(map(_checked, weights))
        """Weight of each micro-batch, or None if the losses are summed."""
        self._total = sum(weight or 0 for weight in self.weights)

    def share(self, loss: Tensor, index: int) -> Tensor | None:
        if (weight := self.weights[index]) is None:
            return loss.float()
        return loss.float() * (weight / self._total) if weight else None


def _checked(weight: Any) -> float | None:
    is_number = isinstance(weight, Real) or (isinstance(weight, Tensor) and weight.numel() == 1)
    if not (0 <= float(weight) < math.inf if is_number else isinstance(weight, str) and weight == "sum"):
        raise PipelineError(f"pipeline_weight returned {weight!r}. Return one number from 0, or 'sum'.")
    return float(weight) if is_number else None


def _refusal(flaw: str) -> PipelineError:
    return PipelineError(f"The loss {flaw}, so a pipeline cannot get its gradient from the micro-batches'. {ADVICE}")
