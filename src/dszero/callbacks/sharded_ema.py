"""An exponential moving average (EMA) of the weights, sharded across the ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from dszero import tensors
from dszero.callbacks.monitor import require_count
from dszero.errors import CheckpointError, ConfigError, some
from dszero.namespaces import LightningModule, PortableCallback, Trainer


class ShardedEMA(PortableCallback):
    """Keeps an fp32 average of the trainable parameters, and swaps it in for validation.

    As in torch's `AveragedModel`, the first update copies the weights. Buffers are not averaged. A checkpoint's
    `state_dict` holds the raw weights, and `dszero checkpoint export --ema` gives the average.
    """

    def __init__(self, decay: float = 0.999, every_n_steps: int = 1, validate: bool = True) -> None:
        if not isinstance(decay, int | float) or not 0 <= decay <= 1:
            raise ConfigError(f"ShardedEMA.decay: {decay!r} is not valid. Set it to a number from 0 to 1.")
        require_count(self, "every_n_steps", every_n_steps)
        self.decay = decay
        self.every_n_steps = every_n_steps
        self.validate = validate
        self.averages: dict[str, Tensor] = {}
        self._steps = 0
        self._step_at_batch_start = 0
        self._raw: dict[Tensor, Tensor] = {}
        self._swapped_for_validation = False

    @contextmanager
    def swapped_in(self, module: LightningModule) -> Iterator[None]:
        """Swaps the average into the module temporarily, such as for `trainer.test`. Every rank must enter."""
        if self._raw:
            yield
            return
        self._swap_in(module)
        try:
            yield
        finally:
            self._swap_out()

    @torch.no_grad()
    def copy_to(self, module: LightningModule) -> None:
        """Overwrites the module's weights with the average permanently. Every rank must call this."""
        for param, average in self._placed(module).items():
            tensors.write(param, "weight", average)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._step_at_batch_start = trainer.global_step
        if self.averages:  # The average of a newly unfrozen weight starts at its current value.
            self._include_new(pl_module)

    @override
    @torch.no_grad()
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if trainer.global_step == self._step_at_batch_start:
            return
        self._steps += 1
        if self._steps % self.every_n_steps:
            return
        if placed := self._placed(pl_module):
            weights = [tensors.held(tensors.sharded(param)).float() for param in placed]
            torch._foreach_lerp_(list(map(tensors.held, placed.values())), weights, 1 - self.decay)
        else:
            self._include_new(pl_module)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swapped_for_validation = self.validate and not self._raw
        if self._swapped_for_validation:
            self._swap_in(pl_module)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._swapped_for_validation:
            self._swap_out()

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Saves the raw weights even while the average is swapped in, so that training resumes from them."""
        raw = {param: weight.to(param.dtype) for param, weight in self._raw.items()}
        for name, param in pl_module.named_parameters(remove_duplicate=False):
            if param in raw and name in checkpoint["state_dict"]:
                checkpoint["state_dict"][name] = raw[param]

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Shard the averages here: `load_state_dict`, which Lightning calls next, does not get the module.
        if saved := checkpoint.get("callbacks", {}).get(self.state_key):
            self.averages = saved["averages"]
            self._placed(pl_module)
            saved["averages"] = self.averages

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.averages = {name: average.to("cpu") for name, average in self.averages.items()}

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"averages": dict(self.averages), "steps": self._steps}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.averages = dict(state_dict["averages"])
        self._steps = state_dict["steps"]

    @property
    @override
    def state_key(self) -> str:
        return "ShardedEMA"

    @torch.no_grad()
    def _include_new(self, module: LightningModule) -> None:
        for name, param in module.named_parameters():
            if param.requires_grad and name not in self.averages:
                self.averages[name] = tensors.sharded(param).to(torch.float32, copy=True)

    def _placed(self, module: LightningModule) -> dict[Tensor, Tensor]:
        """Returns each parameter's average, sharded as the parameter currently is."""
        params = dict(module.named_parameters())
        if unfit := [n for n, a in self.averages.items() if n not in params or a.shape != tensors.shape(params[n])]:
            raise CheckpointError(f"ShardedEMA has averages that do not fit this module: {some(unfit)}.")
        with torch.inference_mode(False):
            self.averages = {name: tensors.shard(average, params[name]) for name, average in self.averages.items()}
        return {params[name]: average for name, average in self.averages.items()}

    @torch.no_grad()
    def _swap_in(self, module: LightningModule) -> None:
        self._raw = {param: tensors.sharded(param).clone() for param in self._placed(module)}
        self.copy_to(module)

    @torch.no_grad()
    def _swap_out(self) -> None:
        raw = self._raw
        self._raw = {}
        for param, weight in raw.items():
            tensors.write(param, "weight", weight)
