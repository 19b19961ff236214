"""The monitors' base class, which decides when and how they log."""

from collections.abc import Mapping
from typing import Any

import torch

from dszero.config.keys import integer, require
from dszero.namespaces import Callback, PortableCallback, Trainer


class Monitor(PortableCallback):
    needs_whole_gradients = False

    def __init__(self, every_n_steps: int | None = None) -> None:
        """Sets the logging interval, which defaults to the Trainer's `log_every_n_steps`."""
        if every_n_steps is not None:
            require_count(self, "every_n_steps", every_n_steps)
        self.every_n_steps = every_n_steps

    def is_due(self, trainer: Trainer) -> bool:
        interval = self.every_n_steps or trainer.log_every_n_steps  # type: ignore[attr-defined]
        return bool(interval) and (_step(trainer) + 1) % interval == 0

    def publish(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        trainer.callback_metrics.update(
            zip(metrics, torch.tensor(list(metrics.values()), dtype=torch.float64), strict=True)
        )
        for logger in trainer.loggers:
            logger.log_metrics(dict(metrics), step=_step(trainer))


def require_count(owner: Callback, name: str, value: Any) -> None:
    require(f"{type(owner).__name__}.", **{name: (value, integer(1))})


def _step(trainer: Trainer) -> int:
    """Returns the step that Lightning logs under. Unlike `global_step`, it counts a batch with two optimizers once."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped
