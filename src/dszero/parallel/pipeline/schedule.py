"""Runs a step as a pipeline. It only computes local gradients: the engine reduces and steps as usual."""

import functools
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from dszero.config.pipeline import bubble, micro_batch_count
from dszero.distributed import ranks
from dszero.distributed.broadcast import broadcast
from dszero.errors import ConfigError, DSZeroError, PipelineError
from dszero.parallel.context import Context
from dszero.parallel.pipeline.lockstep import FailedAlone, LeftAlone, Lockstep
from dszero.parallel.pipeline.p2p import Executor
from dszero.parallel.pipeline.plan import PipelinePlan
from dszero.parallel.pipeline.stage import MicroBatches, Stage
from dszero.parallel.schedule import Schedule, Step
from dszero.state.gradients import gradients_aside, take_gradients
from dszero.utils.patching import do_nothing, replaced

_BATCHES_PER_AUDIT = 100
_RUNS_TWICE = (
    "The pipeline ran a batch twice, since its expert-parallel ranks had to weight their micro-batches differently, "
    "as when rows differ in their number of labels. To avoid it, add pipeline_weight(self, batch) to the module, which "
    "returns what a micro-batch's loss is a mean over."
)


class Splitter(Protocol):
    """Splits a step into micro-batches and merges what they log and return. The front end implements it."""

    def split(
        self,
        step: Callable[[Any], Any],
        batch: Any,
        training: bool,
        loss_scale: float | None,
        agree: Callable[[int], int],
    ) -> Sequence[MicroBatches]:
        """Returns one for each chunk. `agree` turns the count that this rank could make into the count to make."""

    def merge(self, results: list[Any]) -> Any:
        """Applies every chunk's `MicroBatches.results` on this stage, and returns the step's output."""


@dataclass
class _Report:
    """The outcome that a stage broadcasts to the other stages at the end of a batch."""

    failure: DSZeroError | None = None
    results: dict[int, Any] = field(default_factory=dict)
    """Those of each chunk that has any."""
    correction: float = 1.0


class PipelineSchedule(Schedule):
    def __init__(self, context: Context, plan: Callable[[], PipelinePlan], splitter: Splitter) -> None:
        """`plan` is a callable because the plan changes if the user adds layers during the run."""
        super().__init__(context)
        self._plan = plan
        self._splitter = splitter
        self._batches = 0
        self._seed = 0
        self._gradients: dict[Tensor, Tensor] = {}
        self._correction = 1.0
        self._lockstep = Lockstep(context.dims)
        context.dims.group("pp")
        context.dims.group("pp", on_host=True)

    @override
    def share_batch(self, batch: Any) -> Any:
        """Broadcasts the first stage's batch and a seed, since each loader may shuffle or augment differently."""
        seeded = super().share_batch(batch), int(torch.randint(2**31, ()))
        batch, self._seed = broadcast(seeded, self.context.dims, ["pp"], 0, self.context.device)
        return batch

    @override
    def share_buffers(self) -> None:
        if self.context.engine is not None:
            self._plan().share_buffers()

    @override
    def forward(self, step: Step, batch: Any, training: bool, loss_scale: float | None) -> Any:
        dims = self.context.dims
        on_module = functools.partial(step, self.context.view.module)
        mixes_gradients = training and dims.ep > 1
        buffers = [(each, each.clone()) for each in self.context.view.module.buffers() if mixes_gradients]
        parts, reports = self._attempt(
            lambda: self._splitter.split(on_module, batch, training, loss_scale, self._lockstep.fewest), training
        )
        correction = reports[-1].correction
        # An expert's gradient adds up those of several ranks' batches, so it cannot be corrected for each afterwards.
        if mixes_gradients and ranks.any_rank(self._lockstep.differ(correction)):
            warnings.warn(_RUNS_TWICE, stacklevel=1)
            self._gradients = {}
            for buffer, value in buffers:
                buffer.data.copy_(value)
            first = parts
            parts, reports = self._attempt(lambda: [each.again(correction) for each in first], training)
        if training:
            self.expected_bubble = bubble(self.context.settings.pipeline, parts[0].count)
            self._correction = 1.0 if dims.is_last_stage else reports[-1].correction  # The last stage has applied it.
        return self._splitter.merge(
            [reports[chunk % dims.pp].results.get(chunk) for chunk in range(self._plan().chunks)]
        )

    def _attempt(
        self, split: Callable[[], Sequence[MicroBatches]], training: bool
    ) -> tuple[Sequence[MicroBatches], list[_Report]]:
        """Runs a batch, and returns its micro-batches and each stage's report. A failure is raised on all stages."""
        dims = self.context.dims
        began = time.perf_counter()
        computed = 0.0
        own_error = None
        try:
            with self._lockstep.together():
                parts = split()
            computed = self._run(parts, training)
            results = zip(self._plan().own_chunks, (each.results() for each in parts), strict=True)
            report = _Report(None, {chunk: each for chunk, each in results if each}, parts[-1].correction)
        except FailedAlone as alone:
            raise alone.__cause__ or alone from None
        except ConfigError as error:
            report = _Report(error)
        except Exception as error:
            own_error = error
            cause = f"{type(error).__name__}: {error}"
            report = _Report(DSZeroError(f"Stage {dims.pp_rank} of the pipeline, on rank {dims.rank}, raised {cause}"))
        reports = self._exchange(report, computed, time.perf_counter() - began, training)
        failures = [each.failure for each in reports if each.failure]
        if training and ranks.any_rank(bool(failures)):  # The other pipelines would wait for this one's gradients.
            failures = [failure for each in ranks.all_gather_object(failures) for failure in each]
        if failures:  # Raise a local error as it is: after a failure on one rank, teardown must not be collective.
            raise own_error or min(failures, key=_remoteness)
        return parts, reports

    def _run(self, parts: Sequence[MicroBatches], training: bool) -> float:
        audit = training and self._batches % _BATCHES_PER_AUDIT == 0
        self._batches += training
        stage = Stage(self._plan(), parts, self._lockstep, self.context.device, self._seed, training, audit)
        keeping = self._keeping_gradients() if training else nullcontext()
        checking = replaced(self.context.order, "check", self._lockstep.check)
        with replaced(self.context.view, "in_micro_batch", True), checking, keeping, stage.intercepting():
            seconds = Executor(stage).run()
            stage.conclude()
        if stage.failure:
            raise stage.failure
        return seconds

    @contextmanager
    def _keeping_gradients(self) -> Iterator[None]:
        """Stashes the gradients until `backward`, since the loop may call `zero_grad` after the pipeline has run."""
        engine = self.context.engine
        assert engine is not None
        engine.arrivals.require_no_strays()
        self._gradients = {}
        with gradients_aside(engine.shards), engine.arrivals.sent_to(do_nothing):
            try:
                yield
            finally:
                self._gradients = take_gradients(engine.shards)

    def _exchange(self, own: _Report, computed: float, elapsed: float, training: bool) -> list[_Report]:
        dims = self.context.dims
        status = torch.zeros(dims.pp, 3, dtype=torch.float64, device="cpu")
        status[dims.pp_rank] = status.new_tensor(
            [bool(own.failure or own.results or dims.is_last_stage), computed, elapsed]
        )
        dist.all_reduce(status, group=dims.group("pp", on_host=True))
        has_news, computing, elapsing = status.T.tolist()
        if training:
            self.stage_times = [{"compute": busy, "wait": max(max(elapsing) - busy, 0.0)} for busy in computing]
        device = self.context.device
        return [broadcast(own, dims, ["pp"], stage, device) if has else _Report() for stage, has in enumerate(has_news)]

    @override
    def backward(self, run: Callable[[], None]) -> None:
        gradients = self._gradients
        self._gradients = {}
        if self._correction != 1 and gradients:
            torch._foreach_mul_(list(gradients.values()), self._correction)
        for param, gradient in gradients.items():
            param.grad = gradient if param.grad is None else param.grad.add_(gradient)

    @override
    def describe(self, batch_size: int | None) -> Iterator[str]:
        dims = self.context.dims
        pipeline = self.context.settings.pipeline
        count = micro_batch_count(pipeline, batch_size)
        head = (
            f"pipeline of {dims.pp} stages, {dims.dp} data-parallel rank{'s' * (dims.dp > 1)}, {count} "
            f"micro-batch{'es' * (count > 1)}, expected bubble {bubble(pipeline, count):.0%}"
        )
        yield "\ndszero:   ".join([head, *self._plan().describe()])


def _remoteness(failure: DSZeroError) -> int:
    """Ranks the failures of a batch, so that the cause is raised and not what followed from it."""
    return isinstance(failure, PipelineError) + isinstance(failure, LeftAlone)
