"""`torch.cuda`, for one simulated GPU."""

import functools
import importlib
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from tests.support.cuda.streams import Event, Stream, gpu

_BYTES = 2**34
_generator = torch.Generator()


@contextmanager
def drawing_on_the_gpu():
    """The GPU has a generator of its own, which gives other numbers than the host's for the same seed."""
    host = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host)


class _OnDevice(nullcontext):
    """A class, since torch asks `isinstance` of it."""


def _seed(seed):
    _generator.manual_seed((seed + 1) % 2**64)


def _returning(value):
    return lambda *_, **__: value


def _as_on_the_cpu(function):
    """The kernels are the CPU's, so its autocast stands in."""

    @functools.wraps(function)
    def run(*args, **kwargs):
        def renamed(value):
            return "cpu" if isinstance(value, str) and value == "cuda" else value

        return function(*map(renamed, args), **{key: renamed(value) for key, value in kwargs.items()})

    return run


def install():
    properties = SimpleNamespace(
        name="simulated GPU", total_memory=_BYTES, major=7, minor=5, memory_clock_rate=5_000_000, memory_bus_width=256
    )
    generator = SimpleNamespace(manual_seed=_seed, set_state=_generator.set_state)
    vars(torch.cuda).update(
        dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved"), _returning(0)),
        **dict.fromkeys(("empty_cache", "reset_peak_memory_stats", "set_device", "_lazy_init"), _returning(None)),
        **dict.fromkeys(("is_available", "is_bf16_supported", "is_initialized"), _returning(True)),
        max_memory_reserved=_returning(0),
        memory_stats=_returning({}),
        mem_get_info=_returning((_BYTES, _BYTES)),
        is_current_stream_capturing=_returning(False),
        device_count=_returning(gpu.count),
        current_device=_returning(gpu.index),
        device=_OnDevice,
        get_device_properties=_returning(properties),
        get_device_capability=_returning((properties.major, properties.minor)),
        Stream=Stream,
        Event=Event,
        stream=gpu.on_stream,
        current_stream=lambda device=None: gpu.current,
        default_stream=_returning(gpu.default),
        synchronize=gpu.synchronize,
        manual_seed=_seed,
        manual_seed_all=_seed,
        default_generators=[generator] * gpu.count,
        get_rng_state=lambda device=None: _generator.get_state(),
        set_rng_state=lambda state, device=None: _generator.set_state(state),
        get_rng_state_all=lambda: [_generator.get_state()],
        set_rng_state_all=lambda states: _generator.set_state(states[0]),
        nvtx=None,
        _initialized=True,  # Else activation checkpointing does not restore the generator.
    )
    torch.cuda.nccl.version = _returning((2, 28, 0))
    torch.autocast.__init__ = _as_on_the_cpu(torch.autocast.__init__)
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        setattr(torch, name, _as_on_the_cpu(getattr(torch, name)))
    for package in ("lightning_fabric", "pytorch_lightning", "lightning.fabric", "lightning.pytorch"):
        ddp = importlib.import_module(package).strategies.DDPStrategy
        # With device ids, the oracle would need CUDA's own code.
        ddp.determine_ddp_device_ids = ddp._determine_ddp_device_ids = _returning(None)
