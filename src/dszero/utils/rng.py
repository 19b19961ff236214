"""Random draws that are the same on several ranks, or that leave the user's generators alone."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


@contextmanager
def preserved_rng(device: torch.device) -> Iterator[None]:
    """What is drawn or seeded inside leaves the generators of the rest of the program as they were."""
    state = rng_state(device)
    try:
        yield
    finally:
        set_rng_state(device, state)


def reseed(device: torch.device, *place: int) -> None:
    seed = hash(place) % 2**32
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def rng_state(device: torch.device) -> tuple[Any, ...]:
    """The state of Python's, numpy's and torch's generators, and that of `device`."""
    on_device = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), on_device


def set_rng_state(device: torch.device, state: tuple[Any, ...]) -> None:
    python, numpy, on_host, on_device = state
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(on_host)
    if on_device is not None:
        torch.cuda.set_rng_state(on_device, device)
