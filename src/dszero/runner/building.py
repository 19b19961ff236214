"""Provides the context for `configure_model`, in which weights are sharded as the model is built."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dszero.config.resolve import Facts, resolve
from dszero.config.settings import Settings
from dszero.distributed.dims import ParallelDims
from dszero.parallel.parallelize import ParallelPlan
from dszero.runner import replication
from dszero.runner.construction import Construction
from dszero.state.params.record import model_spec_of
from dszero.zero import runtime
from dszero.zero.layouts import stage3


@contextmanager
def building_sharded(
    module: nn.Module, settle: Callable[[], Settings], dims: ParallelDims, device: torch.device
) -> Iterator[None]:
    """Shards `module` while it is built. `settle` returns the settings, which may depend on the finished model."""
    construction = Construction()
    with construction.running(module):
        with device:  # As under DDP, use the device's RNG and create plain tensors on the device.
            yield
        with construction.paused():
            settings = settle()
        plan = ParallelPlan.of(module, settings, dims) if construction.has_sharded else None
    synchronize = functools.partial(_synchronize, construction)
    if plan is not None:
        plan.shard(synchronize)
        if settings.gathers_weights and dims.tp == 1:
            config = resolve(settings, Facts(ranks=dims.world_size, training=False))
            with runtime.starting(device, config) as deepspeed, runtime.running(deepspeed, device):
                stage3.partition(deepspeed, module, config, dims, device, synchronize)
    construction.finish()


def _synchronize(construction: Construction, param: Tensor) -> None:
    if not model_spec_of(param) and not construction.restore(param):
        replication.broadcast_weight(param)
