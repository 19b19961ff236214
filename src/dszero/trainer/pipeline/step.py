"""The user's step on the micro-batches of one batch, as one stage runs it."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from numbers import Real
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily

from dszero.engine.patching import method_replaced
from dszero.engine.pipeline.placeholder import require_values
from dszero.errors import PipelineError, some
from dszero.trainer.pipeline import batches
from dszero.trainer.pipeline.combining import Reduced, Term, flaw_of
from dszero.trainer.pipeline.logs import Logs
from dszero.trainer.pipeline.metrics import Metrics
from dszero.trainer.pipeline.reductions import Reductions


class MicroSteps:
    """`scale` is what the whole batch's loss is multiplied by for its backward, or None if there is none."""

    def __init__(
        self,
        module: LightningModule,
        step: Callable[[Any], Any],
        batch: Any,
        bounds: Sequence[int],
        metrics: Metrics,
        scale: float | None,
    ) -> None:
        self._module, self._step, self._metrics, self._scale = module, step, metrics, scale
        self._batches = batches.split(batch, bounds)
        self._rows = [stop - start for start, stop in itertools.pairwise(bounds)]
        self.logs = Logs(metrics, self._rows)
        self._outputs: list[Any] = []
        self._losses: list[Reduced] = []
        self._expected_weight = 0.0
        self._after_model: dict[str, Any] | None = None

    def run(self, index: int) -> Tensor | None:
        batch = self._batches[index]
        given = getattr(self._module, "pipeline_weight", None)
        self._given = () if given is None else (_checked_weight(given(batch)),)
        self._reductions, self._after_model, self._is_first = Reductions(self._rows[index]), None, index == 0
        note = functools.partial(self.logs.note, index, self._kept)
        with method_replaced(self._module, "log", note), self._reductions if len(self._rows) > 1 else nullcontext():
            output = self._step(batch)
        self._require_no_side_effects()
        self._outputs.append(batches.mapped(output, self._kept))
        return None if self._scale is None else self._weighted(output, index)

    @contextmanager
    def in_layer(self, is_last: bool) -> Iterator[None]:
        """The last layer may compute the loss. Watching the others would only slow them."""
        is_watched = _get_current_function_mode() is self._reductions
        with _pop_mode_temporarily() if is_watched and not is_last else nullcontext():
            yield
        if is_last and self._is_first:
            self._after_model = _attributes(self._module)

    def _require_no_side_effects(self) -> None:
        if (before := self._after_model) is None:
            return
        if changed := [name for name, mark in _attributes(self._module).items() if before.get(name) != mark]:
            raise PipelineError(
                f"The step changes {some(changed)} after it has called the model. Only a pipeline's last stage gets "
                "that far, and once for each micro-batch. Return the value from the step, and keep it in a hook such "
                "as on_validation_batch_end, which gets the whole batch's output on every rank."
            )

    def _kept(self, value: Any) -> Any:
        """Without its graph, and with what it takes to combine it."""
        require_values(value, "is returned")
        terms = self._reductions.terms_of(value)
        if not isinstance(value, Tensor):
            return Reduced(value, terms) if isinstance(value, Real) else value
        is_scalar = not value.ndim or value.numel() == 1 < min(self._rows)
        if is_scalar and self._given and (len(terms) != 1 or terms[0].kind in ("unclear", "bent")):
            terms = self._given
        return Reduced(value.detach(), terms) if terms or is_scalar else value.detach()

    def _weighted(self, output: Any, index: int) -> Tensor | None:
        """The batch's total weight is known only at its end, so `correction` mends the guess that is made here."""
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise PipelineError("training_step must return a scalar loss with a gradient, alone or under 'loss'.")
        terms = self._given or tuple(term for term in self._reductions.terms_of(loss) if term.kind != "row")
        self._losses.append(reduced := Reduced(loss.detach(), terms))
        self._outputs[-1] = {**self._outputs[-1], "loss": reduced} if isinstance(output, Mapping) else reduced
        assert self._scale is not None
        if reduced.leading.kind == "sum":
            return loss.float() * self._scale
        weight = reduced.leading.weight(self._rows[index])
        self._expected_weight = self._expected_weight or weight * sum(self._rows) / self._rows[index]
        return loss.float() * (self._scale * weight / self._expected_weight) if weight else None

    def correction(self) -> float:
        """The factor that turns the gradients of all backward passes into the whole batch's."""
        if len(self._rows) > 1 and (flaw := flaw_of(self._losses, self._rows)):
            raise PipelineError(
                f"The loss {flaw}, so a pipeline cannot tell the whole batch's from those of its micro-batches. Add "
                "pipeline_weight(self, batch) to the module, which returns what a micro-batch's loss is a mean over, "
                "such as its number of labels, or 'sum' if the losses add up. Or set pipeline.micro_batches=1."
            )
        total = sum(loss.leading.weight(rows) for loss, rows in zip(self._losses, self._rows, strict=True))
        return self._expected_weight / total if self._expected_weight else 1.0

    def output(self) -> Any:
        return batches.join(self._outputs, self._rows)


def _checked_weight(weight: Any) -> Term:
    if isinstance(weight, str) and weight == "sum":
        return Term("sum")
    is_number = isinstance(weight, Real) or (isinstance(weight, Tensor) and weight.numel() == 1)
    if not is_number or not 0 <= float(weight) < float("inf"):
        raise PipelineError(f"pipeline_weight returned {weight!r}. Return one number from 0, or 'sum'.")
    return Term("mean", float(weight))


def _attributes(module: nn.Module) -> dict[str, Any]:
    """Marks that change when one of the module's own attributes is set, appended to, or edited in place."""

    def mark(value: Any, depth: int = 0) -> Any:
        if isinstance(value, Tensor):
            with torch._C.DisableTorchFunction():
                return id(value), value.is_inference() or value._version
        if type(value).__name__ in ("dict", "defaultdict", "Counter") and depth < 2:
            return [mark(each, depth + 1) for each in value.values()]
        if isinstance(value, list | set):
            return id(value), len(value)
        return repr(value) if isinstance(value, Real | str) else id(value)

    own = {name: value for name, value in vars(module).items() if name not in ("log", "_parameters", "_buffers")}
    return {f"self.{name}": mark(value) for name, value in {**own, **module._buffers}.items()}
