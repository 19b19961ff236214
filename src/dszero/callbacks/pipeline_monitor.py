"""A callback that logs how well a pipeline's stages are balanced."""

from typing import Any

from typing_extensions import override

from dszero.callbacks.monitor import Monitor
from dszero.errors import ConfigError
from dszero.namespaces import LightningModule, Trainer


class PipelineMonitor(Monitor):
    """Logs `pipeline/stage_N/compute` and `/wait` in seconds, for the step's last batch on rank 0's pipeline.
    `pipeline/bubble` is the share of all stages' time spent waiting, and `pipeline/expected_bubble` the formula's."""

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        times = getattr(trainer.strategy, "stage_times", None)
        if not times:
            raise ConfigError("PipelineMonitor needs a pipeline. Set the strategy's pipeline.stages, or remove it.")
        if self.is_due(trainer) and not trainer.fit_loop._should_accumulate():
            metrics = {
                f"pipeline/stage_{n}/{name}": value for n, own in enumerate(times) for name, value in own.items()
            }
            metrics["pipeline/bubble"] = sum(own["wait"] for own in times) / sum(metrics.values())
            metrics["pipeline/expected_bubble"] = trainer.strategy.expected_bubble  # type: ignore[attr-defined]
            self.publish(trainer, metrics)
