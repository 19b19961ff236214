"""Saves, restores and seeds RNG state, to keep it equal across ranks or to leave the user's state untouched."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


@contextmanager
def preserved_rng(device: torch.device) -> Iterator[None]:
    """Restores the RNG state on exit, so that sampling or seeding inside does not affect the rest of the program."""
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
    """Returns the RNG state of Python, numpy, torch's CPU generator and `device`."""
    on_device = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), on_device


def set_rng_state(device: torch.device, state: tuple[Any, ...]) -> None:
    python, numpy, on_host, on_device = state
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(on_host)
    if on_device is not None:
        torch.cuda.set_rng_state(on_device, device)


@contextmanager
def own_stream(device: torch.device, index: int) -> Iterator[None]:
    """Gives `device` other random numbers for each `index`, and afterwards one state for all that had one before.

    The numbers depend only on the state on entry, so activation checkpointing repeats them.
    """
    left = _enter_own_stream(device, index)
    try:
        yield
    finally:
        _leave_own_stream(device, *left)


@torch.compiler.disable
def _enter_own_stream(device: torch.device, index: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the arguments for `_leave_own_stream`."""
    common = _device_state(device)
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(hash((zlib.crc32(common.numpy().data), index)) % 2**63)
    return common, _device_state(device)


@torch.compiler.disable
def _leave_own_stream(device: torch.device, common: torch.Tensor, seeded: torch.Tensor) -> None:
    has_drawn = not torch.equal(_device_state(device), seeded)
    torch.cuda.set_rng_state(common, device) if device.type == "cuda" else torch.set_rng_state(common)
    if has_drawn:  # Else the next stream would repeat this one.
        torch.rand(1, device=device)


def _device_state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
