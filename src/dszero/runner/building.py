"""The scope of `configure_model`, in which no rank holds more of the model than its share."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dszero.config.resolve import Facts, resolve
from dszero.config.settings import Settings
from dszero.distributed.dims import ParallelDims
from dszero.parallel.expert.plan import ExpertPlan
from dszero.parallel.pipeline.plan import Plan
from dszero.parallel.tensor.plan import Plan as TensorPlan
from dszero.runner import replication
from dszero.runner.construction import Construction
from dszero.state.params import owners
from dszero.state.spec import Cut, cut_of
from dszero.zero import runtime
from dszero.zero.layouts import Stage3Layout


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
        plan = Plan.of(module, settings.pipeline, dims) if settings.is_pipelined and construction.has_sharded else None
        cuts = _cuts(module, settings, dims) if construction.has_sharded else None
    unshard = functools.partial(_unshard, construction)
    if plan is not None:
        plan.place_weights(unshard)
    if cuts is not None:
        owners.divide(module, cuts, settings.gathers_weights, unshard)
    if settings.gathers_weights and construction.has_sharded and dims.tp == 1:
        config = resolve(settings, Facts(ranks=dims.world_size, training=False))
        with runtime.starting(device, config) as deepspeed:
            Stage3Layout.partition(deepspeed, module, config, device, unshard)
    construction.finish()


def _cuts(module: nn.Module, settings: Settings, dims: ParallelDims) -> dict[Tensor, Cut] | None:
    if dims.ep > 1:
        return ExpertPlan.of(module, dims, settings.gathers_weights).cuts()
    return TensorPlan.of(module, dims).cuts() if dims.tp > 1 else None


def _unshard(construction: Construction, param: Tensor) -> None:
    if not cut_of(param) and not construction.restore(param):
        replication.broadcast_weight(param)
