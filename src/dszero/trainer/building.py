"""The scope of `configure_model`, in which no rank holds more of the model than its share."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dszero.config.resolve import Facts, resolve
from dszero.config.settings import Settings
from dszero.engine import runtime
from dszero.engine.construction import Construction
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
        yield
        with construction.paused():
            settings = settle()
        plan = Plan.of(module, settings.pipeline, mesh) if settings.is_pipelined and construction.has_dealt else None
        pieces = TensorPlan.of(module, mesh) if mesh.tensor > 1 and construction.has_dealt else None

    make_whole = functools.partial(_make_whole, construction)
    if plan is not None:
        plan.place_weights(make_whole)
    elif pieces is not None:
        pieces.place_weights(settings.gathers_weights, make_whole)
    elif settings.gathers_weights and construction.has_dealt:
        config = resolve(settings, Facts(ranks=mesh.size, training=False))
        with runtime.starting(device, config) as deepspeed:
            Partitioned.partition(deepspeed, module, config, device, make_whole)
    construction.finish()


def _make_whole(construction: Construction, param: Tensor) -> None:
    if not construction.restore(param):
        replicas.broadcast_weight(param)
