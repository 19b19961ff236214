"""A run whose module is cut into the stages of a pipeline."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from typing_extensions import override

from dszero.config.pipeline import bubble, even_bounds, micro_batch_count
from dszero.config.resolve import Facts
from dszero.config.settings import Settings
from dszero.distributed import broadcast, ranks
from dszero.distributed.dims import DATA_PARALLEL, ParallelDims
from dszero.errors import DSZeroError, PipelineError
from dszero.frontends.trainer.micro_batches import checks
from dszero.frontends.trainer.micro_batches.logs import Entry, Key, repeat_logs
from dszero.frontends.trainer.micro_batches.metrics import Changes, Metrics
from dszero.frontends.trainer.micro_batches.step import MicroSteps
from dszero.frontends.trainer.micro_batches.whole_batch import Dimensions
from dszero.parallel.pipeline.engine import StagedEngine
from dszero.parallel.pipeline.plan import Plan
from dszero.parallel.pipeline.stage import Stage
from dszero.runner.runner import Run
from dszero.state.view import ShardView
from dszero.utils import batches
from dszero.zero.engine import Engine

_BATCHES_PER_AUDIT = 100


@dataclass
class _Report:
    """What a stage tells the others of its pipeline at the end of a batch."""

    failure: DSZeroError | None = None
    logs: dict[Key, Entry] = field(default_factory=dict)
    metrics: Changes = field(default_factory=dict)
    output: Any = None
    correction: float = 1.0


class PipelineRun(Run):
    def __init__(self, trainer: Trainer, settings: Settings, view: ShardView, dims: ParallelDims) -> None:
        super().__init__(trainer, settings, view, dims)
        self.plan = Plan.of(self.module, settings.pipeline, dims)
        self._metrics, self._batches = Metrics(self.module), 0
        self._seed = 0
        self._dimensions: Dimensions = {}

    @override
    def set_up(self) -> None:
        self.dims.group(*DATA_PARALLEL), self.dims.group("pp"), self.dims.group("pp", on_host=True)
        self._raise(checks.trainer_problems(self.trainer, dist.get_backend(), self.training))
        super().set_up()

    @override
    def _new_engine(self, config: dict[str, Any], params: list[nn.Parameter], fp32_gradients: bool) -> Engine:
        self.plan = self.plan.renewed()
        return StagedEngine(self.plan, params, config, self.device, fp32_gradients)

    @override
    def share_buffers(self) -> None:
        if self.view.engine is not None:
            self.plan.share_buffers()

    @override
    def _describe_layout(self, facts: Facts) -> list[str]:
        stages, count = self.dims.pp, micro_batch_count(self.settings.pipeline, facts.batch_size)
        head = (
            f"pipeline of {stages} stages, {facts.ranks} replica{'s' * (facts.ranks > 1)}, {count} "
            f"micro-batch{'es' * (count > 1)}, expected bubble {bubble(stages, count):.0%}"
        )
        return ["\ndszero:   ".join([head, *self.plan.describe()])]

    @override
    def _parameters_here(self) -> list[nn.Parameter]:
        stages = self.plan.stages_of_parameters()
        return [param for param in self.module.parameters() if self.dims.pp_rank in stages[param]]

    @override
    def begin_evaluation(self, batches: list[int | float]) -> None:
        self.ensure_engine()
        self._require_samplers_over_replicas()

    @override
    def share_batch(self, batch: Any) -> Any:
        """Each stage has a loader of its own, which may shuffle or augment in another way."""
        batch, self._seed = broadcast.broadcast((batch, int(torch.randint(2**31, ()))), self.dims, 0, self.device)
        return batch

    @override
    def step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        engine, training, (batch, *rest) = self.view.engine, self.trainer.training, args
        assert isinstance(engine, StagedEngine)
        self.before_step()
        if self._hooks_may_edit_batch():
            batch = self.share_batch(batch)
        began, computed, failure = time.perf_counter(), 0.0, None
        try:
            steps, count = self._split(lambda part: step(part, *rest, **kwargs), batch)
            audit = training and self._batches % _BATCHES_PER_AUDIT == 0
            self._batches += training
            stage = Stage(self.plan, steps, count, self.device, self._seed, training, audit)
            with mock.patch.object(self.view, "in_micro_batch", True):
                computed = engine.run(stage)
                if stage.failure:
                    raise stage.failure
            report = _Report(None, steps.logs, self._metrics.changes(), steps.output, steps.correction)
        except PipelineError as error:
            report = _Report(error)
        except Exception as error:
            failure, cause = error, f"{type(error).__name__}: {error}"
            report = _Report(
                DSZeroError(f"Stage {self.dims.pp_rank} of the pipeline, on rank {self.dims.rank}, raised {cause}")
            )
        return self._conclude(engine, report, failure, computed, time.perf_counter() - began)

    def _hooks_may_edit_batch(self) -> bool:
        assert self.trainer.state.stage is not None
        name = f"on_{self.trainer.state.stage.dataloader_prefix}_batch_start".replace("_val_", "_validation_")
        hooks = (getattr(owner, name) for owner in (self.module, *self.trainer.callbacks))  # type: ignore[attr-defined]
        return any(not getattr(hook, "__module__", "").startswith(("lightning.", "dszero.")) for hook in hooks)

    def _split(self, step: Callable[[Any], Any], batch: Any) -> tuple[MicroSteps, int]:
        pipeline, scale = self.settings.pipeline, None
        rows = batches.rows_of(batch, pipeline.micro_batches != 1)
        count = micro_batch_count(pipeline, rows)
        if count > 1 and (problems := list(checks.batch_statistics_problems(self.module))):
            raise PipelineError(*problems)
        if self.stepper and self.trainer.training:
            scale = (self.stepper.scale or 1.0) / self.trainer.accumulate_grad_batches
            self._free_spent_gradients()
        bounds = even_bounds(rows, count)
        return MicroSteps(self.module, step, batch, bounds, self._metrics, scale, self._dimensions), count

    def _free_spent_gradients(self) -> None:
        """Lightning will clear them after the step, but until then they would lie beside the new ones."""
        trainer, hooks = self.trainer, ("on_before_zero_grad", "optimizer_zero_grad")
        is_plain = not any(is_overridden(hook, self.module) for hook in hooks)
        is_plain &= not any(is_overridden(hooks[0], each) for each in trainer.callbacks)  # type: ignore[attr-defined]
        if is_plain and trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches == 0:
            for optimizer in self.view.optimizers:
                optimizer.zero_grad()

    def _conclude(
        self, engine: StagedEngine, own: _Report, own_error: Exception | None, computed: float, elapsed: float
    ) -> Any:
        """Bring every stage to where it would be, had it run the whole step."""
        dims, trainer = self.dims, self.trainer
        has_news = bool(own.failure or own.logs or own.metrics or dims.is_last_stage)
        status = torch.zeros(dims.pp, 4, dtype=torch.float64, device="cpu")
        status[dims.pp_rank] = status.new_tensor([has_news, trainer.should_stop, computed, elapsed])
        dist.all_reduce(status, group=dims.group("pp", on_host=True))
        news, stops, computing, elapsing = status.T.tolist()
        trainer.should_stop = any(stops)
        reports = [
            broadcast.broadcast(own, dims, stage, self.device) if has else _Report() for stage, has in enumerate(news)
        ]
        failures = [report.failure for report in reports if report.failure]
        if trainer.training and ranks.any_rank(bool(failures)):  # The other replicas would wait for gradients.
            failures = [failure for each in ranks.all_gather_object(failures) for failure in each]
        if failures:  # After one rank's own error, none may go on to tear down together.
            raise own_error or min(failures, key=lambda failure: isinstance(failure, PipelineError))
        for report in reports:
            self._metrics.apply(report.metrics)
        repeat_logs(self.module, self._metrics, [report.logs for report in reports])
        if self.stepper and trainer.training:
            self.stage_times = [{"compute": busy, "wait": max(max(elapsing) - busy, 0.0)} for busy in computing]
            correction = 1.0 if dims.is_last_stage else reports[-1].correction  # The last stage has applied it.
            self.stepper.finished_backward = functools.partial(engine.add_computed_gradients, correction)
        return reports[-1].output
