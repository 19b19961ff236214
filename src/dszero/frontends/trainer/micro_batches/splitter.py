"""Splits a Lightning step into micro-batches, and merges their logs, metrics and output."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from dszero.config.pipeline import chunks_per_stage, even_bounds, micro_batch_count
from dszero.errors import PipelineError, some
from dszero.frontends.trainer.micro_batches.logs import repeat_logs
from dszero.frontends.trainer.micro_batches.metrics import Metrics
from dszero.frontends.trainer.micro_batches.step import MicroSteps, Results
from dszero.frontends.trainer.micro_batches.whole_batch import Dimensions
from dszero.namespaces import PACKAGES, Trainer, is_overridden
from dszero.state.view import ShardView
from dszero.utils import batches
from dszero_configs.schema import PipelineConfig


class StepSplitter:
    def __init__(self, trainer: Trainer, config: PipelineConfig, view: ShardView, may_run_twice: bool) -> None:
        self.trainer = trainer
        self.module = trainer.lightning_module
        self.view = view
        self._config = config
        chunks = chunks_per_stage(config)
        self._metrics = [Metrics(self.module, has_own_state=chunks > 1 or may_run_twice) for _ in range(chunks)]
        self._dimensions: Dimensions = {}

    def split(
        self,
        step: Callable[[Any], Any],
        batch: Any,
        training: bool,
        loss_scale: float | None,
        agree: Callable[[int], int],
    ) -> list[MicroSteps]:
        rows = batches.rows_of(batch, self._config.micro_batches != 1)
        count = agree(micro_batch_count(self._config, rows))
        if count > 1 and (problems := list(_batch_statistics_problems(self.module))):
            raise PipelineError(*problems)
        scale = None
        if training:
            scale = (loss_scale or 1.0) / self.trainer.accumulate_grad_batches
            self._free_spent_gradients()
        bounds = even_bounds(rows, count)
        return [
            MicroSteps(self.module, step, batch, bounds, metrics, scale, self._dimensions, is_repeat=turn > 0)
            for turn, metrics in enumerate(self._metrics)
        ]

    def merge(self, results: list[Results | None]) -> Any:
        given = [each or Results() for each in results]
        self.trainer.should_stop = any(each.should_stop for each in given)
        for each in given:
            self._metrics[0].apply(each.metrics)
        repeat_logs(self.module, self._metrics[0], [each.logs for each in given])
        return given[-1].output

    def _free_spent_gradients(self) -> None:
        """Frees last step's gradients. Lightning clears them only after `training_step`, which would keep two sets."""
        trainer = self.trainer
        hooks = ("on_before_zero_grad", "optimizer_zero_grad")
        is_plain = not any(is_overridden(hook, self.module) for hook in hooks)
        is_plain &= not any(is_overridden(hooks[0], each) for each in trainer.callbacks)  # type: ignore[attr-defined]
        if is_plain and trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches == 0:
            for optimizer in self.view.optimizers:
                optimizer.zero_grad()


def hooks_may_edit_batch(trainer: Trainer) -> bool:
    assert trainer.state.stage is not None
    name = f"on_{trainer.state.stage.dataloader_prefix}_batch_start".replace("_val_", "_validation_")
    hooks = (getattr(owner, name) for owner in (trainer.lightning_module, *trainer.callbacks))  # type: ignore[attr-defined]
    return any(not getattr(hook, "__module__", "").startswith((*PACKAGES, "dszero.")) for hook in hooks)


def _batch_statistics_problems(module: nn.Module) -> Iterator[str]:
    norms = [(name, each) for name, each in module.named_modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]
    if live := [name for name, norm in norms if norm.training or norm.running_mean is None]:
        yield (
            f"{some(live)} would take statistics of a micro-batch, not of the batch. Use GroupNorm or LayerNorm, keep "
            "it in eval mode, or set pipeline.micro_batches=1."
        )
