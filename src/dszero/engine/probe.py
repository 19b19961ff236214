"""Finds out by trial whether an optimizer can step flat slices of its parameters."""

import copy
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from dszero.engine.partition import shape_of
from dszero.engine.twin import State, is_by_element, step_copy

_MATRICES = ((6, 7), (130, 131))
"""Some optimizers factor or quantize the state of large tensors only."""
_STEPS = 3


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
    """Try the optimizer, with the settings of one of its groups, on tensors like the group's and on slices of them."""
    # A warm-up may have set the rate to 0, which would hide every difference.
    settings = {**group, "lr": 0.1} if "lr" in group else group
    dimensions = sorted({len(shape_of(param)) for param in group["params"]} - {0, 1, 2})
    results = []
    for shape in (*_MATRICES, *((3,) * count for count in dimensions)):
        result = _compare(optimizer, settings, torch.Size(shape), device, made_up_front=False)
        results.append(
            result if result.runs_on_copies else _compare(optimizer, settings, torch.Size(shape), device, True)
        )
    return Probe(results[0].runs_on_copies, all(result.by_element for result in results), results[0].slots)


def _compare(
    optimizer: Optimizer, settings: dict[str, Any], shape: torch.Size, device: torch.device, made_up_front: bool
) -> Probe:
    """`made_up_front` is for an optimizer that makes its state in its constructor, and never later."""
    generator = torch.Generator().manual_seed(0)
    start, *gradients = torch.randn(1 + _STEPS, *shape, generator=generator, device="cpu").to(device)

    def cut(tensor: Tensor) -> list[Tensor]:
        return [part.clone() for part in tensor.flatten().tensor_split([11, shape.numel()])]

    whole, parts = start.clone(), cut(start)
    state = {param: _blank_state(optimizer, param) for param in (whole, *parts)} if made_up_front else {}
    if not _trial(optimizer, settings, [whole], [[each] for each in gradients], state) or torch.equal(whole, start):
        return Probe()
    slots = sum(is_by_element(key, value, shape) for key, value in state.get(whole, {}).items())
    ran = _trial(optimizer, settings, parts, [cut(gradient) for gradient in gradients], state)
    return Probe(True, ran and torch.allclose(torch.cat(parts), whole.flatten(), atol=1e-6), slots)


def _blank_state(optimizer: Optimizer, stand_in: Tensor) -> State:
    param, state = next(iter(optimizer.state.items()), (stand_in, {}))
    return {
        key: torch.zeros_like(stand_in) if is_by_element(key, value, shape_of(param)) else copy.deepcopy(value)
        for key, value in state.items()
    }


def _trial(
    optimizer: Optimizer,
    settings: dict[str, Any],
    params: list[Tensor],
    gradients: list[list[Tensor]],
    state: dict[Tensor, State],
) -> bool:
    device = params[0].device
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            for step in gradients:
                for param, gradient in zip(params, step, strict=True):
                    param.grad = gradient.clone()
                    step_copy(optimizer, [{**settings, "params": [param]}], state)
    except Exception:  # An optimizer may object to a stand-in in any way it likes.
        return False
    return True
