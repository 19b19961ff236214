"""A callback that logs the norms of gradients, weights and updates."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from dszero import tensors
from dszero.callbacks.monitor import Monitor, require_count
from dszero.namespaces import LightningModule, Trainer


@dataclass
class _Before:
    """The state of one parameter just before an optimizer step."""

    weight: Tensor
    gradient_norm: float
    non_zero: float


class GradientMonitor(Monitor):
    """Logs `grad_norm`, `weight_norm` and `update_ratio` (each as `/total` and per layer), `grad_zero_share` and
    `grad_clipped`. It gathers nothing, and keeps a copy of this rank's shards during a logged step.

    A layer is a module with its own parameters or, with `depth`, the first `depth` parts of a parameter's name.
    """

    def __init__(self, every_n_steps: int | None = None, depth: int | None = None) -> None:
        super().__init__(every_n_steps)
        if depth is not None:
            require_count(self, "depth", depth)
        self.depth = depth
        self._before: dict[Tensor, _Before] = {}
        self._clipped: list[Tensor | None] = []

    @override
    @torch.no_grad()
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if not self.is_due(trainer):
            return
        self._note_clipping(trainer)
        own = set(pl_module.parameters())
        params = [p for group in optimizer.param_groups for p in group["params"] if p in own and p.grad is not None]
        gradients = [tensors.sharded(param, "grad") for param in params]
        measures = zip(tensors.norms(gradients).tolist(), tensors.norms(gradients, 0).tolist(), strict=True)
        for param, (norm, non_zero) in zip(params, measures, strict=True):
            self._before[param] = _Before(tensors.sharded(param).to(torch.float32, copy=True), norm, non_zero)

    @override
    @torch.no_grad()
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if not self._before:
            return
        self._note_clipping(trainer)
        before = self._before
        self._before = {}
        clipped = self._clipped
        self._clipped = []
        updates = [record.weight for record in before.values()]
        weight_norms = tensors.norms(updates).tolist()
        torch._foreach_sub_(list(map(tensors.held, updates)), [tensors.held(tensors.sharded(p)) for p in before])

        names: dict[Tensor, str] = {param: name for name, param in pl_module.named_parameters()}
        layers: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
        for param, weight, update in zip(before, weight_norms, tensors.norms(updates).tolist(), strict=True):
            for layer in ("total", self._layer_of(names[param])):
                layers[layer].append((before[param].gradient_norm, weight, update))
        metrics = {}
        for layer, rows in layers.items():
            gradient, weight, update = (math.hypot(*column) for column in zip(*rows, strict=True))
            metrics[f"grad_norm/{layer}"] = gradient
            metrics[f"weight_norm/{layer}"] = weight
            metrics[f"update_ratio/{layer}"] = update / weight if weight else math.nan
        elements = sum(tensors.shape(param).numel() for param in before)
        metrics["grad_zero_share"] = 1 - sum(record.non_zero for record in before.values()) / elements
        if clipped:
            metrics["grad_clipped"] = float(any(clipped))
        self.publish(trainer, metrics)

    def _note_clipping(self, trainer: Trainer) -> None:
        """Records whether the last measured step was clipped. Only dszero's strategy reports this."""
        if self._before and hasattr(trainer.strategy, "clipped"):
            self._clipped.append(trainer.strategy.clipped)

    def _layer_of(self, name: str) -> str:
        return ".".join(name.split(".")[:-1][: self.depth]) or name
