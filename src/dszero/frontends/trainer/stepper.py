"""Lightning's backward and optimizer step, on the shard view: loss scale, hooks that want whole gradients, clipping."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from dszero.config.settings import Settings
from dszero.distributed import ranks
from dszero.state.gradients import all_gather_gradients, are_finite, clip, gradients_of, parameters_of
from dszero.state.view import ShardView
from dszero.zero.loss_scale import DeepSpeedLossScale, LossScale, TorchLossScale

_BEFORE_STEP = ("on_before_optimizer_step", "configure_gradient_clipping")
_AFTER_BACKWARD = ("on_after_backward",)


class Stepper:
    def __init__(self, trainer: Trainer, settings: Settings, view: ShardView) -> None:
        self.view, self.plugin = view, trainer.precision_plugin
        self.module = trainer.lightning_module
        self.sync = True
        """False inside an accumulation window."""
        self.clipped: Tensor | None = None
        self.finished_backward: Callable[[], None] | None = None
        """Delivers the gradients of a backward that has run inside the step, as a pipeline's does."""
        self._clipping: Tensor | None = None
        self.loss_scale = _loss_scale(self.plugin, settings, trainer)

        gathers = settings.gather_gradients if settings.shards_state else False
        view.keeps_gradients_whole = gathers is True
        self._before_step = _overriders(trainer, _BEFORE_STEP) if gathers else []
        self._after_backward = _overriders(trainer, _AFTER_BACKWARD) if gathers else []
        self.gatherers = ["gather_gradients=True"] if gathers is True else self._before_step + self._after_backward

    @property
    def scale(self) -> float | None:
        return self.loss_scale.value if self.loss_scale else None

    def backward(self, loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        loss, scale = self.plugin.pre_backward(loss, self.module), self.scale
        scaled = loss.float() * self.loss_scale.value if isinstance(self.loss_scale, DeepSpeedLossScale) else loss

        def reduced(run: Callable[[], None]) -> None:
            self.view.backward(run, scaled, sync=self.sync, scale=scale)
            self._keep_gradients_whole()

        if self.finished_backward is not None:
            reduced(self.finished_backward)
        elif is_overridden("backward", self.module):
            self.plugin.backward(_calling(reduced, scaled), self.module, optimizer, *args, **kwargs)
        else:
            reduced(lambda: self.plugin.backward(scaled, self.module, optimizer, *args, **kwargs))
        with self._whole_for(self._after_backward):
            return self.plugin.post_backward(loss, self.module)

    def step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        def finish_gradients() -> Any:
            result = closure()
            self.view.reduce_pending(self.scale)
            self._keep_gradients_whole()
            return result

        def run_hooks(result: Any) -> Any:
            with self._whole_for(self._before_step):
                self.plugin._after_closure(self.module, optimizer)
            self.clipped, self._clipping = self._clipping, None
            return result

        if self.loss_scale is None:
            return optimizer.step(closure=lambda: run_hooks(finish_gradients()), **kwargs)
        # In the order of Lightning's own mixed precision, where an overflow keeps the optimizer from being called.
        finish_gradients()
        for param in parameters_of(optimizer):
            if param.grad is not None and param not in self.view.params:
                param.grad /= self.loss_scale.value
        overflow = ranks.any_rank(not are_finite(gradients_of(optimizer)))
        run_hooks(None)
        result = None if overflow else optimizer.step(**kwargs)
        self.view.readable.difference_update(parameters_of(optimizer))
        self.loss_scale.update(overflow)
        return result

    def clip_gradients(
        self,
        optimizer: Optimizer,
        clip_val: float = 0.0,
        gradient_clip_algorithm: GradClipAlgorithmType = GradClipAlgorithmType.NORM,
    ) -> None:
        """Stands in for the precision plugin's method of this name."""
        if clip_val > 0:
            self.view.reduce_pending(self.scale)
            by_value = gradient_clip_algorithm == GradClipAlgorithmType.VALUE
            self._clipping = clip(gradients_of(optimizer), clip_val, by_value)

    def _keep_gradients_whole(self) -> None:
        if self.view.keeps_gradients_whole:
            all_gather_gradients(self.module.parameters())

    def _whole_for(self, hooks: list[str]) -> AbstractContextManager[None]:
        # The weights too: torch refuses `p.grad = ...` on a partitioned parameter, and `p.norm()` would be 0.
        return self.view.gathered([], list(self.module.parameters()), grads=True) if hooks else nullcontext()


def _calling(reduced: Callable[[Callable[[], None]], None], loss: Tensor) -> Tensor:
    """`loss`, whose backward goes through `reduced`, so that the user's next line already sees complete gradients."""

    class Loss(Tensor):
        @classmethod
        def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func not in (Tensor.backward, torch.autograd.backward):
                return super().__torch_function__(func, types, args, kwargs)
            plain_args, plain_kwargs = tree_map_only(cls, lambda each: each.as_subclass(Tensor), (args, kwargs or {}))
            return reduced(lambda: func(*plain_args, **plain_kwargs))

    return loss.as_subclass(Loss)


def _loss_scale(plugin: Precision, settings: Settings, trainer: Trainer) -> LossScale | None:
    device, scaler = trainer.strategy.root_device, getattr(plugin, "scaler", None)
    if scaler is not None and scaler.is_enabled():
        return TorchLossScale(scaler, device)
    if plugin.precision == "16-true":
        return DeepSpeedLossScale({**settings.deepspeed.get("fp16", {}), "enabled": True}, device)
    return None


def _overriders(trainer: Trainer, hooks: tuple[str, ...]) -> list[str]:
    """The user's hooks among `hooks`, apart from those of a class that says that it works on shards."""
    owners = [(trainer.lightning_module, LightningModule), *((each, Callback) for each in trainer.callbacks)]  # type: ignore[attr-defined]
    return [
        f"{type(owner).__name__}.{hook}"
        for owner, parent in owners
        for hook in hooks
        if getattr(owner, "needs_whole_gradients", True)
        and hasattr(parent, hook)
        and is_overridden(hook, owner, parent)
    ]
