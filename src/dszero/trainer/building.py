"""The scope of `configure_model`, in which no rank holds more of the model than its share."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dszero.config.resolve import Facts, resolve
from dszero.config.settings import Settings
from dszero.engine import keepers, runtime
from dszero.engine.construction import Construction
from dszero.engine.cut import Cut, cut_of
from dszero.engine.expert.plan import ExpertPlan
from dszero.engine.layouts import Partitioned
from dszero.engine.mesh import Mesh
from dszero.engine.pipeline.plan import Plan
from dszero.engine.tensor.plan import Plan as TensorPlan
from dszero.trainer import replicas


@contextmanager
def building_sharded(
    module: nn.Module, settle: Callable[[], Settings], mesh: Mesh, device: torch.device
) -> Iterator[None]:
    """`settle` gives the settings, which may depend on the model that has been built."""
    construction = Construction()
    with construction.running(module):
        with device:  # As under DDP, whose random numbers and plain tensors are the device's.
            yield
        with construction.paused():
            settings = settle()
        plan = Plan.of(module, settings.pipeline, mesh) if settings.is_pipelined and construction.has_dealt else None
        cuts = _cuts(module, settings, mesh) if construction.has_dealt else None
    make_whole = functools.partial(_make_whole, construction)
    if plan is not None:
        plan.place_weights(make_whole)
    if cuts is not None:
        keepers.divide(module, cuts, settings.gathers_weights, make_whole)
    if settings.gathers_weights and construction.has_dealt and mesh.tensor == 1:
        config = resolve(settings, Facts(ranks=mesh.size, training=False))
        with runtime.starting(device, config) as deepspeed:
            Partitioned.partition(deepspeed, module, config, device, make_whole)
    construction.finish()


def _cuts(module: nn.Module, settings: Settings, mesh: Mesh) -> dict[Tensor, Cut] | None:
    if mesh.expert > 1:
        return ExpertPlan.of(module, mesh, settings.gathers_weights).cuts()
    return TensorPlan.of(module, mesh).cuts() if mesh.tensor > 1 else None


def _make_whole(construction: Construction, param: Tensor) -> None:
    if not cut_of(param) and not construction.restore(param):
        replicas.broadcast_weight(param)
