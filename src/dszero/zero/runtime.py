"""Imports DeepSpeed for a device, and starts it without noise or native builds."""

import importlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from dszero.distributed import gloo
from dszero.state.params.zero3 import is_reduced_with_its_leaf
from dszero.utils.environment import environment


def import_deepspeed(device: torch.device) -> Any:
    """DeepSpeed would pick its accelerator by what the machine has, whatever the Trainer runs on."""
    if "deepspeed" not in sys.modules:
        # It tries out the compiler, and would show the commands in an application that logs, such as Hydra's.
        with environment("DS_ACCELERATOR", device.type), ExitStack() as scope:
            scope.callback(logging.disable, logging.root.manager.disable)
            logging.disable(max(logging.INFO, logging.root.manager.disable))
            import deepspeed
    import deepspeed
    from deepspeed.accelerator import cpu_accelerator, cuda_accelerator, get_accelerator, set_accelerator

    if get_accelerator().device_name() != device.type:
        chosen = cpu_accelerator.CPU_Accelerator if device.type == "cpu" else cuda_accelerator.CUDA_Accelerator
        set_accelerator(chosen())
    if device.type == "cpu":
        # DeepSpeed refuses fp16 where the CPU has no fast path for it; torch and DDP run it.
        get_accelerator().is_fp16_supported = lambda: True
        # It would start a process to count them, for each bucket of gradients.
        get_accelerator().device_count = lambda: 1
    return deepspeed


@contextmanager
def starting(device: torch.device, config: dict[str, Any]) -> Iterator[Any]:
    """The scope in which an engine is built. Yields the `deepspeed` module."""
    deepspeed = import_deepspeed(device)
    # DeepSpeed calls these under their old names, about which its users can do nothing.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.(all_gather_into|reduce_scatter)_tensor` is deprecated")
    warnings.filterwarnings("ignore", r".*LeafSpec", module="dszero")  # torch warns as its own trees are unpickled.
    # DeepSpeed would make a copy of the world group, without the user's timeout.
    deepspeed.utils.groups._WORLD_GROUP = dist.group.WORLD
    deepspeed.utils.groups.mpu = None  # An earlier engine's.
    with ExitStack() as scope:
        # DeepSpeed takes this as the device's index. SLURM leaves it unset, and `devices=[2, 3]` makes it wrong.
        for name in {"LOCAL_RANK"} | ({"OMPI_COMM_WORLD_LOCAL_RANK"} & os.environ.keys()):
            scope.enter_context(environment(name, str(device.index or 0)))
        # Stage 3 reads it again in mid-run, when it must be the true one for Lightning.
        deepspeed.runtime.zero.utils.os = SimpleNamespace(environ=dict(os.environ))
        # The weights are equal on all ranks already, and its broadcast fails on those in `channels_last`.
        scope.enter_context(mock.patch.object(deepspeed.DeepSpeedEngine, "_broadcast_model", _nothing))
        # Its shared-memory collectives need a compiler, and half a minute to build.
        scope.enter_context(mock.patch.dict(deepspeed.ops.__compatible_ops__, deepspeed_shm_comm=False))
        # It would cast frozen weights to the type of those that train.
        scope.enter_context(mock.patch.object(deepspeed.DeepSpeedEngine, "_cast_module_mixed_precision", _nothing))
        stage3 = importlib.import_module("deepspeed.runtime.zero.stage3")
        scope.enter_context(mock.patch.object(stage3, "z3_leaf_parameter", is_reduced_with_its_leaf))
        if "log_level" not in config:
            logger = logging.getLogger("DeepSpeed")
            logger.addFilter(_is_error)
            scope.callback(logger.removeFilter, _is_error)
        deepspeed.init_distributed(dist.get_backend())
        gloo.install(deepspeed.comm.comm.cdb)
        yield deepspeed


def forget_job() -> None:
    """The next job's other ranks are fresh processes, so DeepSpeed must number modules and weights as they will."""
    if deepspeed := sys.modules.get("deepspeed"):
        deepspeed.utils.groups._WORLD_GROUP = None
        deepspeed.zero.Init.param_id = 0
        deepspeed.runtime.zero.parameter_offload.DeepSpeedZeRoOffload._register_deepspeed_module.__defaults__ = ([0],)


def _nothing(*_: Any) -> None:
    pass


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
