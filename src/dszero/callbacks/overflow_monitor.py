"""A callback that detects and skips steps with non-finite gradients."""

import logging
import math
from typing import Any

from torch.optim import Optimizer
from typing_extensions import override

from dszero import tensors
from dszero.callbacks.monitor import Monitor, require_count
from dszero.errors import NonFiniteError, some
from dszero.namespaces import LightningModule, Trainer

_log = logging.getLogger(__name__)


class OverflowMonitor(Monitor):
    """Logs `loss_scale` and `skipped_steps`, and names the parameters whose gradients went non-finite.

    fp16 skips such a step anyway. In other precisions this callback skips it, whereas DDP would corrupt the weights.
    It raises `NonFiniteError` once any one optimizer has skipped `max_skipped_in_a_row` consecutive steps.
    """

    def __init__(self, max_skipped_in_a_row: int = 25, every_n_steps: int | None = None) -> None:
        super().__init__(every_n_steps)
        require_count(self, "max_skipped_in_a_row", max_skipped_in_a_row)
        self.max_skipped_in_a_row = max_skipped_in_a_row
        self.skipped_steps = 0
        self.non_finite: list[str] = []
        """Names of the parameters that had non-finite gradients in the latest skipped step."""
        self._in_a_row: dict[int, int] = {}

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        stepped = {param for group in optimizer.param_groups for param in group["params"]}
        params = {name: p for name, p in pl_module.named_parameters() if p in stepped and p.grad is not None}
        largest = tensors.norms([tensors.sharded(param, "grad") for param in params.values()], math.inf)
        names = [name for name, value in zip(params, largest.tolist(), strict=True) if not math.isfinite(value)]
        index = trainer.optimizers.index(optimizer)
        scale = _loss_scale(trainer)
        self._in_a_row[index] = self._in_a_row.get(index, 0) + 1 if names else 0
        metrics = {
            "skipped_steps": self.skipped_steps + bool(names),
            **({} if scale is None else {"loss_scale": scale}),
        }
        if names or self.is_due(trainer):
            self.publish(trainer, metrics)
        if not names:
            return

        self.skipped_steps = self.skipped_steps + 1
        self.non_finite = names
        if self._in_a_row[index] >= self.max_skipped_in_a_row:
            raise NonFiniteError(
                f"{self._in_a_row[index]} steps in a row had gradients that were not finite, in {some(names)}. "
                "The weights are those of the last good step. Check the data and the learning rate."
            )
        if trainer.is_global_zero:
            _log.warning("Step %d is skipped: non-finite gradients in %s", trainer.global_step, some(names))
        if scale is None:
            optimizer.zero_grad(set_to_none=True)  # An optimizer skips parameters that have no gradient.

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"skipped_steps": self.skipped_steps, "in_a_row": dict(self._in_a_row)}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.skipped_steps = state_dict["skipped_steps"]
        self._in_a_row = dict(state_dict["in_a_row"])


def _loss_scale(trainer: Trainer) -> float | None:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return getattr(trainer.strategy, "loss_scale", scaler and scaler.get_scale())
