"""The user's step on the micro-batches of one batch, as one stage runs it."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from numbers import Real
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from dszero.engine.patching import method_replaced
from dszero.engine.pipeline.placeholder import require_values
from dszero.errors import PipelineError, some
from dszero.trainer.pipeline import batches
from dszero.trainer.pipeline.logs import Logs
from dszero.trainer.pipeline.metrics import Metrics
from dszero.trainer.pipeline.reductions import Reductions, Scalar, Term, flaw_of, weight_of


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
        self._losses: list[Scalar] = []
        self._expected_weight = 0.0
        self._after_model: dict[str, Any] | None = None

    def run(self, index: int) -> Tensor | None:
        batch = self._batches[index]
        given = getattr(self._module, "pipeline_weight", None)
        self._weight = None if given is None else _checked_weight(given(batch))
        self._reductions, self._after_model = Reductions(self._rows[index]), None
        self._is_first, self._is_following = index == 0, False
        note = functools.partial(self.logs.note, index, self._kept)
        with method_replaced(self._module, "log", note), ExitStack() as self._scope:
            output = self._step(batch)
        self._require_no_side_effects()
        self._outputs.append(batches.mapped(output, self._kept))
        return None if self._scale is None else self._weighted(output, index)

    def before_last_layer(self) -> None:
        if not self._is_following and len(self._rows) > 1:
            self._is_following = True
            self._scope.enter_context(self._reductions)

    def after_last_layer(self) -> None:
        if self._is_first:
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
        value = value.detach() if isinstance(value, Tensor) else value
        is_scalar = isinstance(value, Real) or (isinstance(value, Tensor) and not value.ndim)
        if not is_scalar and not (isinstance(value, Tensor) and value.numel() == 1 < min(self._rows)):
            return value
        if self._weight is not None and not terms:
            terms = (Term("mean", self._weight),) * isinstance(value, Tensor)
        elif self._weight is not None and len(terms) > 1:
            terms = (Term("mean", self._weight),)
        return Scalar(value, terms)

    def _weighted(self, output: Any, index: int) -> Tensor | None:
        """The batch's total weight is known only at its end, so `correction` mends the guess that is made here."""
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise PipelineError("training_step must return a scalar loss with a gradient, alone or under 'loss'.")
        terms = self._reductions.terms_of(loss) if self._weight is None else (Term("mean", self._weight),)
        self._losses.append(scalar := Scalar(loss.detach(), terms))
        self._outputs[-1] = {**self._outputs[-1], "loss": scalar} if isinstance(output, Mapping) else scalar
        assert self._scale is not None
        if scalar.leading.kind == "sum":
            return loss.float() * self._scale
        weight = weight_of(scalar.leading, self._rows[index])
        self._expected_weight = self._expected_weight or weight * sum(self._rows) / self._rows[index]
        return loss.float() * (self._scale * weight / self._expected_weight) if weight else None

    def correction(self) -> float:
        """The factor that turns the gradients of all backward passes into the whole batch's."""
        if len(self._rows) > 1 and (flaw := flaw_of(self._losses, self._rows)):
            raise PipelineError(
                f"The loss {flaw}, so those of micro-batches do not add up to the whole batch's. Set "
                "pipeline.micro_batches=1, or accept a weighted mean of them: add pipeline_weight(self, batch) to the "
                "module, which returns a micro-batch's weight, such as its number of labels."
            )
        total = sum(weight_of(loss.leading, rows) for loss, rows in zip(self._losses, self._rows, strict=True))
        return self._expected_weight / total if self._expected_weight else 1.0

    def output(self) -> Any:
        return batches.join(self._outputs, self._rows)


def _checked_weight(weight: Any) -> float:
    is_number = isinstance(weight, Real) or (isinstance(weight, Tensor) and weight.numel() == 1)
    if not is_number or not 0 <= float(weight) < float("inf"):
        raise PipelineError(f"pipeline_weight returned {weight!r}. Return one number from 0.")
    return float(weight)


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
