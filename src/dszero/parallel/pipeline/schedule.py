"""Runs a step as a 1F1B pipeline. It only computes local gradients: the engine reduces and steps as usual."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from dszero.config.pipeline import bubble, micro_batch_count
from dszero.distributed import ranks
from dszero.distributed.broadcast import broadcast
from dszero.errors import DSZeroError, PipelineError
from dszero.parallel.context import Context
from dszero.parallel.pipeline.plan import PipelinePlan
from dszero.parallel.pipeline.stage import MicroBatches, Stage
from dszero.parallel.schedule import Schedule, Step
from dszero.state.gradients import gradients_aside, take_gradients
from dszero.utils.patching import do_nothing, replaced

_BATCHES_PER_AUDIT = 100


class Splitter(Protocol):
    """Splits a step into micro-batches and merges what they log and return. The front end implements it."""

    def split(
        self, step: Callable[[Any], Any], batch: Any, training: bool, loss_scale: float | None
    ) -> MicroBatches: ...

    def merge(self, results: list[Any]) -> Any:
        """Applies every stage's `MicroBatches.results` on this stage, and returns the step's output."""


@dataclass
class _Report:
    """The outcome that a stage broadcasts to the other stages at the end of a batch."""

    failure: DSZeroError | None = None
    results: Any = None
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
        context.dims.group("pp")
        context.dims.group("pp", on_host=True)

    @override
    def share_batch(self, batch: Any) -> Any:
        """Broadcasts the first stage's batch and a seed, since each loader may shuffle or augment differently."""
        seeded = batch, int(torch.randint(2**31, ()))
        batch, self._seed = broadcast(seeded, self.context.dims, ["pp"], 0, self.context.device)
        return super().share_batch(batch)

    @override
    def share_buffers(self) -> None:
        if self.context.engine is not None:
            self._plan().share_buffers()

    @override
    def forward(self, step: Step, batch: Any, training: bool, loss_scale: float | None) -> Any:
        dims = self.context.dims
        began = time.perf_counter()
        computed = 0.0
        own_error = None
        try:
            parts = self._splitter.split(functools.partial(step, self.context.view.module), batch, training, loss_scale)
            computed = self._run(parts, training)
            report = _Report(None, parts.results(), parts.correction)
        except PipelineError as error:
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
            raise own_error or min(failures, key=lambda failure: isinstance(failure, PipelineError))
        if training:
            self._correction = 1.0 if dims.is_last_stage else reports[-1].correction  # The last stage has applied it.
        return self._splitter.merge([each.results for each in reports])

    def _run(self, parts: MicroBatches, training: bool) -> float:
        from dszero.parallel.pipeline.p2p import Instructions

        audit = training and self._batches % _BATCHES_PER_AUDIT == 0
        self._batches += training
        stage = Stage(self._plan(), parts, self.context.device, self._seed, training, audit)
        keeping = self._keeping_gradients() if training else nullcontext()
        with replaced(self.context.view, "in_micro_batch", True), keeping, stage.intercepting():
            seconds = Instructions(stage).run()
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
        count = micro_batch_count(self.context.settings.pipeline, batch_size)
        head = (
            f"pipeline of {dims.pp} stages, {dims.dp} data-parallel rank{'s' * (dims.dp > 1)}, {count} "
            f"micro-batch{'es' * (count > 1)}, expected bubble {bubble(dims.pp, count):.0%}"
        )
        yield "\ndszero:   ".join([head, *self._plan().describe()])
