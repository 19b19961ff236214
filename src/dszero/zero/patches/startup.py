"""Patches for `deepspeed.initialize`, and for the process-wide state that it sets."""

import functools
import os
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from dszero.distributed import gloo
from dszero.utils.patching import Changes, all_replaced, do_nothing, on_exit, replaced, replaced_item
from dszero.zero.patches.registry import patch


@patch
def device_index_as_local_rank(device: torch.device) -> Changes:
    """DeepSpeed uses LOCAL_RANK as the device index. SLURM leaves it unset, and `devices=[2, 3]` makes it wrong."""
    for name in {"LOCAL_RANK"} | ({"OMPI_COMM_WORLD_LOCAL_RANK"} & os.environ.keys()):
        yield replaced_item(os.environ, name, str(device.index or 0))


@patch
def device_index_at_stage_3(deepspeed: Any, device: torch.device) -> Changes:
    """Stage 3 reads LOCAL_RANK again during training, when Lightning needs the true value in the environment."""
    variables = {**os.environ, "LOCAL_RANK": str(device.index or 0)}
    yield replaced(deepspeed.runtime.zero.utils, "os", SimpleNamespace(environ=variables))


@patch
def no_weight_broadcast(deepspeed: Any) -> Changes:
    """The engine broadcasts the weights, which are already equal, and fails on those in `channels_last`."""
    yield replaced(deepspeed.DeepSpeedEngine, "_broadcast_model", do_nothing)


@patch
def no_shared_memory_op(deepspeed: Any) -> Changes:
    """DeepSpeed builds shared-memory collectives for CPU ranks, which takes a compiler and half a minute."""
    yield replaced_item(deepspeed.ops.__compatible_ops__, "deepspeed_shm_comm", False)


@patch
def no_cast_of_frozen_weights(deepspeed: Any) -> Changes:
    """The engine casts frozen weights to the dtype of those that train."""
    yield replaced(deepspeed.DeepSpeedEngine, "_cast_module_mixed_precision", do_nothing)


@patch
def own_process_groups(deepspeed: Any) -> Changes:
    """DeepSpeed clones the world group without the job's timeout, and leaks an engine's `mpu` to the next engine."""
    yield all_replaced(deepspeed.utils.groups, _WORLD_GROUP=dist.group.WORLD, mpu=None)


@patch
def logging_only_while_running(deepspeed: Any, config: dict[str, Any]) -> Changes:
    """An engine's log settings outlast it. Its `comms_logger` would go on waiting for each collective of later runs."""
    if config.get("comms_logger", {}).get("enabled"):
        yield on_exit(setattr, deepspeed.comm.comm.comms_logger, "enabled", False)
    logger = deepspeed.utils.logger
    for each in (logger, *logger.handlers) if "log_level" in config else ():
        yield on_exit(each.setLevel, each.level)


@patch
def gloo_collectives(deepspeed: Any) -> Changes:
    """DeepSpeed calls gloo's all-gather and reduce-scatter, which take two to four times as long as ours."""
    backend = deepspeed.comm.comm.cdb
    yield replaced(backend, "all_gather_function", functools.partial(gloo.all_gather, backend.all_gather_function))
    scatter = functools.partial(gloo.reduce_scatter, backend.reduce_scatter_function)
    yield replaced(backend, "reduce_scatter_function", scatter)
