"""Implements `dszero.plan`."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
import torch

from dszero.config.estimates import Machine
from dszero.config.keys import Kind, integer, one_of, require
from dszero.config.memory import parse_bytes
from dszero.config.memory_plan import MemoryPlan
from dszero.config.resolve import PRECISIONS
from dszero.config.settings import parse_settings
from dszero.distributed.dims import ParallelDims
from dszero.errors import raise_problems
from dszero.namespaces import LightningModule, is_overridden
from dszero.planning.profiling import idle_trainer, profile_of
from dszero.planning.weightless import outline, without_weights
from dszero.utils.rng import preserved_rng
from dszero_configs.schema import ParallelConfig

_SIZE = Kind("bytes, or a size such as '80GiB'", lambda value: value is None or bool(parse_bytes(value)))


def plan(
    module: LightningModule,
    batch: Any,
    *,
    devices: int | None = None,
    device_memory: int | str | None = None,
    host_memory: int | str | None = None,
    disk: int | str | None = None,
    precision: str = "32-true",
    accumulate_grad_batches: int = 1,
    parallel: ParallelConfig | Mapping[str, int] | None = None,
    optimizer_sharding: str = "auto",
) -> MemoryPlan:
    """Predict the memory of each way to train `module` on one rank's `batch`, and find the fastest that fits.

    It allocates no weights and does not modify the module. Build a large model in `configure_model`, or under
    `torch.device("meta")`. Memory and disk sizes are per rank. They and `devices` default to this machine's.
    `parallel` and `optimizer_sharding` are the strategy's settings, and apply to every candidate.
    """
    devices = max(torch.cuda.device_count(), 1) if devices is None else devices
    require(
        "",
        devices=(devices, integer(1)),
        accumulate_grad_batches=(accumulate_grad_batches, integer(1)),
        precision=(precision, one_of(*PRECISIONS)),
        device_memory=(device_memory, _SIZE),
        host_memory=(host_memory, _SIZE),
        disk=(disk, _SIZE),
    )
    dims = ParallelDims.of(
        parse_settings({"parallel": parallel, "optimizer_sharding": optimizer_sharding}).parallel, devices
    )
    raise_problems(dims.problems())
    device = parse_bytes(device_memory)
    host = parse_bytes(host_memory)
    is_cpu = device is None and not torch.cuda.is_available()
    if device is None:
        host = host or psutil.virtual_memory().total // min(devices, torch.cuda.device_count() or devices)
        device = host if is_cpu else torch.cuda.get_device_properties(0).total_memory
    machine = Machine(devices=devices, device=device, host=host, disk=parse_bytes(disk) or 0, is_host_the_device=is_cpu)

    module = outline(module, lambda shape, dtype: torch.empty(shape, dtype=dtype, device="meta"))
    module._trainer = idle_trainer(module)
    with without_weights(), preserved_rng(torch.device("cpu")):
        if not list(module.parameters()) and not is_overridden("configure_model", module):
            module.setup("fit")
        module.configure_model()
    profile, notes = profile_of(
        module, batch, precision, accumulate_grad_batches, not is_cpu, dims, optimizer_sharding=optimizer_sharding
    )
    if host is None:
        notes = (*notes, "The host's memory is not given, so it is taken to suffice.")
    return MemoryPlan(profile, machine, notes)


def free_disk_bytes(path: str | None) -> int:
    folder = Path(path).expanduser() if path else None
    return shutil.disk_usage(folder).free if folder and folder.is_dir() else 0
