"""The scope of `configure_model`, in which no rank holds more of the model than its share."""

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
    """`settle` gives the settings, which may depend on the model that has been built."""
    construction = Construction()
    with construction.running(module):
        with device:  # As under DDP, whose random numbers and plain tensors are the device's.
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
