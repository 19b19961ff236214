"""Imports DeepSpeed for a device, and starts it without log noise or native builds."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from dszero.utils.environment import environment
from dszero.utils.patching import Changes, reversible
from dszero.zero.patches import startup
from dszero.zero.patches.leaf_modules import leaves_only_for_gathering


def import_deepspeed(device: torch.device) -> Any:
    """Imports DeepSpeed with the accelerator for `device`. By default it picks by hardware, ignoring the Trainer."""
    if "deepspeed" not in sys.modules:
        # The import probes the compiler, and would log the commands in apps that configure logging, as Hydra does.
        with environment("DS_ACCELERATOR", device.type), ExitStack() as scope:
            scope.callback(logging.disable, logging.root.manager.disable)
            logging.disable(max(logging.INFO, logging.root.manager.disable))
            import deepspeed
    import deepspeed
    from deepspeed.accelerator import cuda_accelerator, get_accelerator, set_accelerator

    from dszero.zero.patches.accelerator import HostAccelerator

    if device.type == "cpu" and not isinstance(get_accelerator(), HostAccelerator):
        set_accelerator(HostAccelerator())
    elif get_accelerator().device_name() != device.type:
        set_accelerator(cuda_accelerator.CUDA_Accelerator())
    return deepspeed


@contextmanager
def starting(device: torch.device, config: dict[str, Any]) -> Iterator[Any]:
    """Yields the `deepspeed` module, patched and joined to the job's process group, for building an engine."""
    deepspeed = import_deepspeed(device)
    # DeepSpeed calls these by their old names, and its users can do nothing about it.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.(all_gather_into|reduce_scatter)_tensor` is deprecated")
    warnings.filterwarnings("ignore", r".*LeafSpec", module="dszero")  # torch warns on unpickling its pytrees.
    with ExitStack() as scope:
        scope.enter_context(startup.device_index_as_local_rank(device))
        scope.enter_context(startup.no_weight_broadcast(deepspeed))
        scope.enter_context(startup.no_shared_memory_op(deepspeed))
        scope.enter_context(startup.no_cast_of_frozen_weights(deepspeed))
        scope.enter_context(leaves_only_for_gathering())
        if "log_level" not in config:
            logger = logging.getLogger("DeepSpeed")
            logger.addFilter(_is_error)
            scope.callback(logger.removeFilter, _is_error)
        deepspeed.init_distributed(dist.get_backend())
        yield deepspeed


def connect(device: torch.device) -> None:
    """Lets DeepSpeed's operators communicate, even in a run that starts no engine."""
    with starting(device, {}):
        pass


@reversible
def running(deepspeed: Any, device: torch.device, config: dict[str, Any]) -> Changes:
    """Applies the process-wide patches that last as long as an engine."""
    yield startup.own_process_groups(deepspeed)
    yield startup.device_index_at_stage_3(deepspeed, device)
    yield startup.gloo_collectives(deepspeed)
    yield startup.logging_only_while_running(deepspeed, config)


def forget_job() -> None:
    """Resets DeepSpeed's module and parameter IDs to 0, to match the fresh processes of the next job's other ranks."""
    if deepspeed := sys.modules.get("deepspeed"):
        deepspeed.zero.Init.param_id = 0
        (counter,) = (
            deepspeed.runtime.zero.parameter_offload.DeepSpeedZeRoOffload._register_deepspeed_module.__defaults__
        )
        counter[0] = 0


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
