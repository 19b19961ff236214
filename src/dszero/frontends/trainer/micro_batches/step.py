"""Runs the user's step on the micro-batches of one batch, on one pipeline stage."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dszero.errors import PipelineError, some
from dszero.frontends.trainer.micro_batches import attributes
from dszero.frontends.trainer.micro_batches.logs import Entry, Key, Logs, merge_logs
from dszero.frontends.trainer.micro_batches.metrics import Changes, Metrics
from dszero.frontends.trainer.micro_batches.tracing import Trace, is_cache
from dszero.frontends.trainer.micro_batches.weighting import ADVICE, DeclaredWeighting, Weighting
from dszero.frontends.trainer.micro_batches.whole_batch import Dimensions, PooledInput, WholeBatch
from dszero.namespaces import LightningModule
from dszero.parallel.pipeline.placeholder import Placeholder, require_values
from dszero.parallel.pipeline.stage import EndOfStage
from dszero.utils import batches
from dszero.utils.patching import replaced


@dataclass
class Results:
    """The results of one batch on one pipeline stage."""

    logs: dict[Key, Entry] = field(default_factory=dict)
    metrics: Changes = field(default_factory=dict)
    output: Any = None
    should_stop: bool = False


class MicroSteps:
    """Runs one batch's micro-batches. `scale` multiplies the loss for the backward, and is None in evaluation.

    `dimensions` caches the batch dimension of each layer output, and is shared across batches. `is_repeat` says that
    an earlier chunk on this rank runs the step too. `known` is the `correction` that an earlier run of the batch found.
    """

    def __init__(
        self,
        module: LightningModule,
        step: Callable[[Any], Any],
        batch: Any,
        bounds: Sequence[int],
        metrics: Metrics,
        scale: float | None,
        dimensions: Dimensions,
        is_repeat: bool,
        known: float = 1.0,
    ) -> None:
        batch = batches.mapped(batch, _copied) if is_repeat else batch
        self._is_repeat = is_repeat
        self._known = known
        self._bounds = bounds
        self._dimensions = dimensions
        self._before = attributes.Snapshot(module)
        self._module = module
        self._step = step
        self._metrics = metrics
        self._scale = scale
        self._batches = batches.split(batch, bounds)
        self._rows = [b - a for a, b in itertools.pairwise(bounds)]
        # The step may edit its batch in place, and the micro-batches are views of it.
        self._whole = batches.mapped(batch, _copied) if len(self._rows) > 1 else None
        self._buffers = list(module.buffers())
        self._traces: list[Trace] = []
        self._passes: list[Logs] = []
        self._outputs: list[Any] = []
        self._weighting = Weighting(len(self._rows))
        self._declared = (
            DeclaredWeighting(list(map(module.pipeline_weight, self._batches)))  # type: ignore[arg-type]
            if hasattr(module, "pipeline_weight")
            else None
        )
        self._after_model: dict[str, Any] | None = None
        self.logs: dict[Key, Entry] = {}
        self.output: Any = None
        self.correction = 1.0
        """Factor by which the earlier stages must multiply their gradients."""
        self.count = len(self._rows)
        metrics.begin_batch(is_split=self.count > 1)

    def results(self) -> Results | None:
        with self._metrics.in_own_state():
            own = Results(self.logs, self._metrics.changes(), self.output, bool(self._module.trainer.should_stop))
        return own if own.logs or own.metrics or own.output is not None or own.should_stop else None

    def again(self, correction: float) -> "MicroSteps":
        self._before.restore(self._before.changed())
        self._before.shorten_lists()
        batch = self._batches[0] if self._whole is None else self._whole
        arguments = self._bounds, self._metrics, self._scale, self._dimensions, self._is_repeat
        return MicroSteps(self._module, self._step, batch, *arguments, correction)

    def run(self, index: int) -> Tensor | None:
        batch = self._batches[index]
        self._after_model = None
        if self._is_repeat and self.count == 1:  # No whole-batch pass follows, to count the step once.
            self._before.restore(self._before.changed())
            self._before.shorten_lists()
        self._passes.append(logs := Logs(self._metrics, self._logged))
        with ExitStack() as scope:
            scope.enter_context(replaced(self._module, "log", logs.note))
            scope.enter_context(self._metrics.in_own_state())
            if len(self._rows) > 1:
                trace = Trace(batches.leaves_of(batch), self._buffers, self._rows[index], sum(self._rows))
                self._traces.append(trace)
                scope.enter_context(self._metrics.on_micro_batch(trace, lambda: logs.is_in_layer))
                scope.enter_context(trace)
            output = self._step(batch)
        self._require_no_side_effects()
        self._outputs.append(batches.mapped(output, self._returned))
        share = None if self._scale is None else self._share_of(_loss_in(output), index)
        for trace in self._traces[-1:]:
            trace.terms.clear()
        return None if share is None or self._scale is None else share * (self._scale * self._known)

    def call_layer(self, name: str, run: Callable[[], Any], arguments: Any, is_last: bool) -> Any:
        logs = self._passes[-1]
        logs.is_in_layer = True
        try:
            result = self._traces[-1].call_layer(name, run, arguments, is_last) if self._traces else run()
        finally:
            logs.is_in_layer = False
        if is_last and len(self._passes) == 1:
            self._after_model = attributes.marks(self._module)
        return result

    def _require_no_side_effects(self) -> None:
        if (before := self._after_model) is None:
            return
        if changed := [
            f"self.{name}" for name, mark in attributes.marks(self._module).items() if before.get(name) != mark
        ]:
            raise PipelineError(
                f"The step changes {some(changed)} after it has called the model. Only a pipeline's last stage gets "
                "that far, and once for each micro-batch. Return the value from the step, and keep it in a hook such "
                "as on_validation_batch_end, which gets the whole batch's output on every rank."
            )

    def _logged(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or isinstance(value, Placeholder):
            return value
        if not self._traces:
            return value.detach().clone()
        with self._traces[-1].paused():
            self._traces[-1].use(value)
            return value.detach().clone()

    def _returned(self, value: Any) -> Any:
        require_values(value, "is returned")
        if isinstance(value, Tensor) and self._traces:
            record = self._traces[-1].records.get(self._traces[-1].use(value, in_full=True).name)
            value = value if record is None or record.value is None else record.value
        return _detached(value)

    def _share_of(self, loss: Tensor, index: int) -> Tensor | None:
        if not self._traces:
            return loss.float()
        return self._declared.share(loss, index) if self._declared else self._weighting.share(loss, self._traces[-1])

    def conclude(self, route: Callable[[Any], Any], is_last: bool) -> None:
        """Computes the whole batch's logs, output and gradients. Within `route(fn)`, layer calls go to `fn`."""
        if not self._traces:
            self.logs = self._passes[0].entries
            self.output = self._outputs[0] if is_last else None
            return
        with self._metrics.in_own_state():
            self._combine(route, is_last)

    def _combine(self, route: Callable[[Any], Any], is_last: bool) -> None:
        self._metrics.end_micro_batches()
        logged = merge_logs(self._passes, self._rows)
        # The whole-batch pass skips the layers and lacks the earlier stages' values, so keep those logs from here.
        in_layers = {key for logs in self._passes for key in logs.in_layers}
        self.logs = {key: entry for key, entry in logged.items() if key in in_layers or entry.origin}
        counters = self._before.changed()
        if is_last or len(logged) > len(self.logs) or self._metrics.deferred or counters:
            try:
                loss, whole = self._find_whole_batch(route, is_last, counters)
            except Exception as error:
                loss = whole = None
                self._merge_as_declared(error, is_last)
            if is_last and self._scale is not None and not self._declared:
                self._complete_gradients(loss, whole)

    def _find_whole_batch(self, route: Any, is_last: bool, counters: list[str]) -> tuple[Any, WholeBatch]:
        """Runs the whole-batch pass. On failure, retries with other candidates for the outputs' batch dimensions."""
        due: list[Dimensions] = [{}]
        failures: list[Exception] = []
        for other in due:
            batch = batches.mapped(self._whole, _copied)
            whole = WholeBatch(batches.leaves_of(batch), self._buffers, self._traces, self._dimensions | other)
            try:
                with self._counting_once(counters), self._metrics.undone_on_failure():
                    loss = self._run_whole_batch(whole, batch, route, is_last, is_retry=bool(other))
            except Exception as error:
                if not failures and not self._declared:
                    is_pooled = isinstance(error, PooledInput)  # Assuming no batch dimension would only hide it.
                    due += [each for each in whole.alternatives[::-1] if not (is_pooled and None in each.values())]
                failures.append(error)
            else:
                self._dimensions |= other
                return loss, whole
        raise failures[0]

    @contextmanager
    def _counting_once(self, counters: list[str]) -> Iterator[None]:
        """Starts the whole-batch pass from the attribute values that the first micro-batch started from."""
        after = attributes.Snapshot(self._module)
        self._before.restore(counters)
        start = attributes.Snapshot(self._module)
        kept = []
        try:
            yield
            kept = start.changed()
        finally:
            after.restore(set(counters) - set(kept))
            after.shorten_lists()

    def _run_whole_batch(self, whole: WholeBatch, batch: Any, route: Any, is_last: bool, is_retry: bool) -> Any:
        """Runs the step on the whole batch, and returns the loss."""

        def call_layer(name: str, run: Callable[[], Any], arguments: Any) -> Any:
            if whole.has_called(name):
                return whole.call_layer(name, run, arguments, isinstance(self._module.get_submodule(name), nn.RNNBase))
            raise PipelineError(f"it calls {name}, which no micro-batch has") if is_last else EndOfStage

        def resolved(value: Any) -> Any:
            with whole.paused():
                value = whole.resolve(value)
                return value if isinstance(value, Placeholder) else _copied(_detached(value))

        logs = Logs(self._metrics, resolved)
        output = None
        logging = replaced(self._module, "log", logs.note)
        with logging, route(call_layer), self._metrics.on_whole_batch(whole), whole, suppress(EndOfStage):
            output = self._step(batch)
        output = batches.mapped(output, whole.resolve)
        lacking = [entry.origin for key, entry in logs.entries.items() if entry.origin and key not in self.logs]
        lacking += [leaf.origin for leaf in batches.leaves_of(output) if isinstance(leaf, Placeholder)]
        if lacking:
            raise PipelineError(f"it logs or returns {lacking[0]}")
        if is_retry and not whole.ends_with_rows:
            raise PipelineError("the model's result has no rows")
        self.logs |= {key: entry for key, entry in logs.entries.items() if not entry.origin}
        self.output = batches.mapped(output, _detached)
        return output.get("loss") if isinstance(output, Mapping) else output

    def _merge_as_declared(self, error: Exception, is_last: bool) -> None:
        cause = str(error) if isinstance(error, PipelineError) else f"{type(error).__name__}: {error}"
        problem = f"A pipeline runs the step once more for the whole batch's results, and there {cause.rstrip('.')}."
        if self._declared is None:
            raise PipelineError(f"{problem} {ADVICE}") from error
        warnings.warn(f"{problem} So pipeline_weight combines the micro-batches' logs and outputs.", stacklevel=1)
        adds_up = None in self._declared.weights
        weights = [weight or 0.0 for weight in self._declared.weights]
        self.logs = merge_logs(self._passes, weights, "sum" if adds_up else None)
        self.output = batches.merge(self._outputs, weights, "sum" if adds_up else "mean") if is_last else None
        for update in self._metrics.deferred:
            update()

    def _complete_gradients(self, loss: Any, whole: WholeBatch | None) -> None:
        assert self._scale is not None and whole is not None
        correction = self._weighting.correction(loss, whole) / self._known
        self.correction = 1.0 if math.isclose(correction, 1.0) else correction
        gradients = [param.grad for param in self._module.parameters() if param.grad is not None]
        if self.correction != 1 and gradients:
            torch._foreach_mul_(gradients, self.correction)
        (loss.float().sum() * self._scale).backward()  # A weight may also enter the loss directly, as in a penalty.


def _loss_in(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise PipelineError("training_step must return a scalar loss with a gradient, alone or under 'loss'.")
    return loss


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _detached(value: Any) -> Any:
    if is_cache(value):
        return None
    return value.detach() if isinstance(value, Tensor) else value
