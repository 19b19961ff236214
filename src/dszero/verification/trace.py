"""Callbacks that record one run and compare a second with it. Each rank keeps its shard of a tensor on the host."""

import math
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from typing_extensions import override

from dszero import tensors
from dszero.distributed import ranks
from dszero.namespaces import LightningModule, PortableCallback, Trainer, seed_everything
from dszero.state.gradients import parameters_of
from dszero.verification.report import Difference, Verification, limit_for

_NOISY = 1e-3
"""Relative rounding difference above which a gradient is noise, which Adam would amplify to a full-size step."""

Key = tuple[int, str, str | None]
"""A step, a quantity and a parameter name."""


class Trace(PortableCallback):
    needs_whole_gradients = False

    def __init__(self, steps: int, seed: int, has_buffers: bool) -> None:
        """Sets up the recording. `has_buffers` is false for a pipeline, where a stage lacks the others' buffers."""
        self._has_buffers = has_buffers
        self.notes: deque[tuple[Key, Any]] = deque()
        self.steps_taken = 0
        self._steps = steps
        self._seed = seed
        self._step = 1

    def note(self, quantity: str, parameter: str | None, value: Any) -> None:
        self.notes.append(((self._step, quantity, parameter), value))

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = 0
        self._note_weights(pl_module, trained=True)
        self._note_weights(pl_module, trained=False)
        for config in trainer.lr_scheduler_configs:  # A scheduler may monitor validation, which is off.
            config.strict = False

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._note_weights(pl_module, trained=False)
        for name, buffer in pl_module.named_buffers() if self._has_buffers else ():
            self.note("buffer", name, buffer.detach().to("cpu", torch.float32, copy=True).flatten())

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._step = trainer.global_step + 1
        # Reseed, since the two strategies advance the RNG state differently during setup.
        seed_everything((self._seed + trainer.fit_loop.total_batch_idx) % 2**32, workers=True, verbose=False)
        self.note("batch", None, _fingerprints(batch))

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._step = trainer.global_step + 1
        stepped = set(parameters_of(optimizer))
        named = {name: param for name, param in pl_module.named_parameters() if param in stepped}
        self.note("total norm", None, float(tensors.norm(named.values())))
        for name, param in named.items():
            gradient = tensors.read(param, "grad") if param.requires_grad else None
            self.note("gradient norm", name, None if gradient is None else (_norm(gradient), _share(gradient)))

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        self.note("loss", None, float(loss) if isinstance(loss, Tensor) and loss.numel() == 1 else None)
        if trainer.global_step > self.steps_taken:
            self.steps_taken = trainer.global_step
            self._note_weights(pl_module, trained=True)
            self.note("update", None, None)
            trainer.should_stop |= self.steps_taken >= self._steps

    def _note_weights(self, module: LightningModule, trained: bool) -> None:
        self._epsilon = max((torch.finfo(p.dtype).eps for p in module.parameters() if p.requires_grad), default=0)
        for name, param in module.named_parameters():
            if param.requires_grad == trained:
                self.note("weight", name, _share(tensors.read(param)))


class Comparison(Trace):
    """Compares the DDP run, which comes second, with the recorded dszero run."""

    def __init__(self, first: Trace, tolerance: float) -> None:
        super().__init__(first._steps, first._seed, first._has_buffers)
        self._first = first.notes
        self._tolerance = tolerance
        self._errors: list[Difference] = []
        self._noisy: dict[str | None, Tensor] = {}
        self._total_norm = 0.0
        self._at_start: dict[str | None, Tensor] = {}
        self._norms: dict[str | None, tuple[float, float, float]] = {}
        """Norms at this step of the difference between the runs, DDP's total weight change, and DDP's weights."""

    @override
    def note(self, quantity: str, parameter: str | None, value: Any) -> None:
        key, other = self._first.popleft() if self._first else (None, None)
        if key != (self._step, quantity, parameter):
            quantity = "steps"
            parameter = None
            error = math.inf
        elif quantity == "total norm":
            self._total_norm = value or 1.0
            return
        elif quantity == "update":
            parameter, error = self._update_error()
        elif value is None or other is None or quantity == "batch":
            error = 0.0 if value == other else math.inf
        elif quantity == "loss":
            error = abs(other - value) / max(1, abs(value))
        elif quantity == "gradient norm":
            error = self._gradient_error(parameter, other, value)
        else:
            error = self._weight_error(parameter, other, value)
        self._errors.append(Difference(self._step, quantity, parameter, math.inf if math.isnan(error) else error))

    def _weight_error(self, name: str | None, other: Tensor, own: Tensor) -> float:
        gaps = torch.where(other == own, 0, (other - own).abs())  # A mask may hold infinities.
        gaps[self._noisy.get(name, slice(0))] = 0
        if self._step:
            self._norms[name] = _norm(gaps), _norm(own - self._at_start.get(name, own)), _norm(own)
        else:
            self._at_start[name] = own
        return float((gaps / own.abs().clamp(min=1)).max()) if gaps.numel() else 0.0

    def _update_error(self) -> tuple[str | None, float]:
        """Returns the weight error beyond rounding, relative to the update size. Weight tolerances hide small steps."""
        norms = self._norms
        self._norms = {}
        gap, moved, size = (math.hypot(*(each[index] for each in norms.values())) for index in range(3))
        excess = max(gap - self._epsilon * size * self._step, 0)
        return max(norms, key=norms.__getitem__, default=None), excess / moved if moved else float(excess > 0)

    def _gradient_error(self, name: str | None, other: tuple[float, Tensor], own: tuple[float, Tensor]) -> float:
        if not math.isfinite(self._total_norm) and not math.isfinite(own[0] + other[0]):
            return 0.0  # An overflow. The weights show whether both runs skipped the step.
        gaps = (other[1] - own[1]).abs()
        noisy = (gaps > _NOISY * own[1].abs()) & (gaps <= torch.finfo(torch.float32).eps * self._total_norm)
        self._noisy[name] = noisy | self._noisy.get(name, False)
        return abs(other[0] - own[0]) / self._total_norm

    def result(self) -> Verification:
        """Combines the errors of all ranks into the result. Every rank must call this."""
        if self._first:
            self._errors.append(Difference(self._first[0][0][0], "steps", None, math.inf))
        largest = dict.fromkeys(("loss", "gradient norm", "weight", "update", "buffer"), 0.0)
        for each in self._errors:
            if each.quantity in largest:
                largest[each.quantity] = max(largest[each.quantity], each.error)
        first = min(self._differences(), default=None, key=lambda each: each[0])
        everyones = ranks.all_gather_object((largest, first, sum(int(each.sum()) for each in self._noisy.values())))
        firsts = [first for _, first, _ in everyones if first]
        return Verification(
            steps=self.steps_taken,
            tolerance=self._tolerance,
            errors={quantity: max(each[0][quantity] for each in everyones) for quantity in largest},
            first_difference=min(firsts, key=lambda each: each[0])[1] if firsts else None,
            left_out=sum(each[2] for each in everyones),
        )

    def _differences(self) -> Iterator[tuple[tuple[int, int, int], Difference]]:
        """Yields the differences over the limit, with a sort key that puts causes before effects within a step."""
        causes = ["batch", "steps", "loss", "gradient norm", "weight", "update", "buffer"]
        for index, each in enumerate(self._errors):
            if each.error > limit_for(each.quantity, self._tolerance):
                yield (each.step, causes.index(each.quantity), index), each


def _fingerprints(batch: Any) -> list[int]:
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    dense = [leaf.detach().cpu() for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout == torch.strided]
    return [zlib.crc32(each.flatten().clone().view(torch.uint8).numpy().data) for each in dense]


def _norm(gradient: Tensor) -> float:
    return float(torch.linalg.vector_norm(gradient, dtype=torch.float64))


def _share(whole: Tensor) -> Tensor:
    return whole.reshape(-1).tensor_split(ranks.world_size())[ranks.rank()].to("cpu", copy=True)
