"""The loss scale of fp16 training."""

from typing import Any, Protocol

import torch

from dszero.errors import NonFiniteError
from dszero.zero.runtime import import_deepspeed


class LossScale(Protocol):
    @property
    def value(self) -> float: ...

    def update(self, overflow: bool) -> None: ...


class TorchLossScale:
    """Drives the `GradScaler` of Lightning's 16-mixed precision with an overflow flag that all ranks have agreed on."""

    def __init__(self, scaler: torch.amp.GradScaler, device: torch.device) -> None:
        self._scaler = scaler
        # A GradScaler learns of an overflow only by looking at an optimizer's gradients.
        self._dummy_weight = torch.zeros(1, device=device)
        self._optimizer = torch.optim.SGD([self._dummy_weight], lr=0.0)
        self._seen: tuple[int, int] | None = None
        self._value = 0.0
        self._good_steps = 0

    @property
    def value(self) -> float:
        """The current scale. It is cached to avoid a device sync, and re-read if other code changes the scaler."""
        if (mark := self._mark()) is None or mark != self._seen:
            self._value = self._scaler.get_scale()
            self._good_steps = self._scaler._get_growth_tracker()
            self._seen = mark
        return self._value

    def _mark(self) -> tuple[int, int] | None:
        scale = self._scaler._scale
        return None if scale is None else (id(scale), scale._version)

    def update(self, overflow: bool) -> None:
        self._dummy_weight.grad = self._scaler.scale(
            torch.full_like(self._dummy_weight, torch.inf if overflow else 0.0)
        )
        scaler = self._scaler
        value = self.value
        scaler.unscale_(self._optimizer)
        scaler.update()
        self._good_steps = 0 if overflow else self._good_steps + 1
        if overflow or self._good_steps == scaler.get_growth_interval():
            self._seen = None  # The scale rarely changes, so re-reading it from the scaler is affordable.
        else:
            self._value = value
            self._seen = self._mark()


class DeepSpeedLossScale:
    """DeepSpeed's loss scaler, configured by the `fp16` section. It serves 16-true, where Lightning has no scaler."""

    STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")

    def __init__(self, section: dict[str, Any], device: torch.device) -> None:
        import_deepspeed(device)
        from deepspeed.runtime.fp16.loss_scaler import CreateLossScaler
        from deepspeed.runtime.precision_config import DeepSpeedFP16Config

        config = DeepSpeedFP16Config(**section)
        dynamic = config.loss_scale == 0
        self._scaler = CreateLossScaler(torch.half, config.loss_scale, dynamic, config.dynamic_loss_scale_args())

    @property
    def value(self) -> float:
        return float(self._scaler.cur_scale)

    def update(self, overflow: bool) -> None:
        try:
            self._scaler.update_scale(overflow)
        except Exception:  # DeepSpeed gives up with a bare Exception.
            raise NonFiniteError(
                f"The gradients are not finite even at the smallest loss scale, {self.value:g}. "
                "Lower the learning rate, or use precision='bf16-true'."
            ) from None

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._scaler, name) for name in self.STATE} if self._scaler.dynamic else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in state.keys() & self.state_dict().keys():
            setattr(self._scaler, name, state[name])
