"""Finds out by trial whether an optimizer can step flat slices of its parameters."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from dszero.engine.twin import State, is_by_element, step_copy

_SHAPE, _CUTS, _STEPS = torch.Size((6, 7)), (0, 11, 42, 42), 3


@dataclass(frozen=True)
class Probe:
    runs_on_copies: bool = False
    """Whether it steps stand-ins of its parameters, such as fp32 masters, from their gradients alone."""
    by_element: bool = False
    """Whether slices of a parameter, stepped apart, end as the parameter does."""
    slots: int = 0
    """How many tensors of a parameter's size it keeps."""


class Probes:
    """Remembers the trial of each parameter group."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._results: WeakKeyDictionary[Optimizer, list[Probe]] = WeakKeyDictionary()

    def is_known(self, optimizer: Optimizer) -> bool:
        return len(self._results.get(optimizer, ())) == len(optimizer.param_groups)

    def of(self, optimizer: Optimizer) -> list[Probe]:
        if not self.is_known(optimizer):
            self._results[optimizer] = [probe(optimizer, group, self._device) for group in optimizer.param_groups]
        return self._results[optimizer]

    def slots(self, optimizer: Optimizer) -> int:
        return max((result.slots for result in self.of(optimizer)), default=0)


def probe(optimizer: Optimizer, group: dict[str, Any], device: torch.device) -> Probe:
    """Try the optimizer, with the settings of one of its groups, on a small matrix and on slices of it."""
    # A warm-up may have set the rate to 0, which would hide every difference.
    settings = {**group, "lr": 0.1} if "lr" in group else group
    generator = torch.Generator().manual_seed(0)
    start, *gradients = torch.randn(1 + _STEPS, *_SHAPE, generator=generator, device="cpu").to(device)
    matrix = start.clone()
    state = _trial(optimizer, settings, [matrix], [[gradient] for gradient in gradients])
    if state is None or torch.equal(matrix, start):
        return Probe()
    slots = sum(is_by_element(key, value, _SHAPE) for key, value in state.get(matrix, {}).items())

    def cut(tensor: Tensor) -> list[Tensor]:
        return [part.clone() for part in tensor.flatten().tensor_split(_CUTS[1:-1])]

    parts = cut(start)
    ran = _trial(optimizer, settings, parts, [cut(gradient) for gradient in gradients]) is not None
    return Probe(True, ran and torch.allclose(torch.cat(parts), matrix.flatten(), atol=1e-6), slots)


def _trial(
    optimizer: Optimizer, settings: dict[str, Any], params: list[Tensor], gradients: list[list[Tensor]]
) -> dict[Tensor, State] | None:
    state: dict[Tensor, State] = {}
    device = params[0].device
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            for step in gradients:
                for param, gradient in zip(params, step, strict=True):
                    param.grad = gradient.clone()
                    step_copy(optimizer, [{**settings, "params": [param]}], state)
    except Exception:  # An optimizer may object to a stand-in in any way it likes.
        return None
    return state
