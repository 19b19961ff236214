"""The scope of `configure_model`, in which no rank holds more of the model than its share."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from dszero.config.settings import Settings
from dszero.engine.construction import Construction
from dszero.engine.mesh import Mesh
from dszero.engine.pipeline.plan import Plan
from dszero.trainer import replicas


@contextmanager
def building_in_stages(module: nn.Module, settings: Settings, mesh: Mesh) -> Iterator[None]:
    construction = Construction()
    with construction.running(module):
        yield
        plan = Plan.of(module, settings.pipeline, mesh) if construction.has_dealt else None

    def make_whole(param: Tensor) -> None:
        if not construction.restore(param):
            replicas.broadcast_weight(param)

    if plan is not None:
        plan.place_weights(make_whole)
    construction.finish()
