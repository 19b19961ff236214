"""Calls Lightning's hooks around the `Runner`'s backward and optimizer step."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from dszero.frontends.base import loss_scale_for
from dszero.namespaces import Trainer, is_overridden
from dszero.runner.runner import Runner
from dszero.zero.loss_scale import DeepSpeedLossScale

_BEFORE_STEP = ("on_before_optimizer_step", "configure_gradient_clipping")
_AFTER_BACKWARD = ("on_after_backward",)


class Stepper:
    def __init__(self, trainer: Trainer, runner: Runner) -> None:
        self.runner = runner
        self.view = view = runner.view
        self.plugin = trainer.precision_plugin
        self.module = trainer.lightning_module
        self.clipped: Tensor | None = None
        self._clipping: Tensor | None = None
        settings = runner.settings
        runner.loss_scale = loss_scale_for(self.plugin, settings, runner.device)
        gathers = settings.gather_gradients if settings.shards_state else False
        view.all_gathers_gradients = gathers is True
        self._before_step = _overriders(trainer, _BEFORE_STEP) if gathers else []
        self._after_backward = _overriders(trainer, _AFTER_BACKWARD) if gathers else []
        self.gatherers = ["gather_gradients=True"] if gathers is True else self._before_step + self._after_backward

    def backward(self, loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        loss = self.plugin.pre_backward(loss, self.module)
        loss_scale = self.runner.loss_scale
        scaled = loss.float() * loss_scale.value if isinstance(loss_scale, DeepSpeedLossScale) else loss
        reduced = functools.partial(self.runner.backward, loss=scaled)
        if is_overridden("backward", self.module):
            self.plugin.backward(_calling(reduced, scaled), self.module, optimizer, *args, **kwargs)
        else:
            reduced(lambda: self.plugin.backward(scaled, self.module, optimizer, *args, **kwargs))
        with self._gathered_for(self._after_backward):
            return self.plugin.post_backward(loss, self.module)

    def step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        def call_hooks() -> None:
            with self._gathered_for(self._before_step):
                self.plugin._after_closure(self.module, optimizer)
            self.clipped = self._clipping
            self._clipping = None

        return self.runner.step(optimizer, closure, call_hooks, **kwargs)

    def clip_gradients(
        self,
        optimizer: Optimizer,
        clip_val: float = 0.0,
        gradient_clip_algorithm: str = "norm",
    ) -> None:
        """Replaces the precision plugin's `clip_gradients`."""
        if clip_val > 0:
            self._clipping = self.runner.clip(optimizer, clip_val, gradient_clip_algorithm == "value") > clip_val

    def _gathered_for(self, hooks: list[str]) -> AbstractContextManager[None]:
        # Gather the weights too: torch rejects `p.grad = ...` on a partitioned parameter, and `p.norm()` would be 0.
        return self.view.gathered([], list(self.module.parameters()), grads=True) if hooks else nullcontext()


def _calling(reduced: Callable[[Callable[[], None]], None], loss: Tensor) -> Tensor:
    """Wraps `loss` so that its backward runs through `reduced`, and the user's next line sees reduced gradients."""

    class Loss(Tensor):
        @classmethod
        def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func not in (Tensor.backward, torch.autograd.backward):
                return super().__torch_function__(func, types, args, kwargs)
            plain_args, plain_kwargs = tree_map_only(cls, lambda each: each.as_subclass(Tensor), (args, kwargs or {}))
            return reduced(lambda: func(*plain_args, **plain_kwargs))

    return loss.as_subclass(Loss)


def _overriders(trainer: Trainer, hooks: tuple[str, ...]) -> list[str]:
    """Returns the user's overrides of `hooks`, except in classes that set `needs_whole_gradients = False`."""
    return [
        f"{type(owner).__name__}.{hook}"
        for owner in (trainer.lightning_module, *trainer.callbacks)  # type: ignore[attr-defined]
        for hook in hooks
        if getattr(owner, "needs_whole_gradients", True) and is_overridden(hook, owner)
    ]
