"""A run in which each rank has its own batches, and only some of the experts."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch import nn
from typing_extensions import override

from dszero.config.resolve import Facts
from dszero.config.settings import Settings
from dszero.engine import divided, keepers, runtime
from dszero.engine.engine import Engine
from dszero.engine.expert.exchange import Exchange
from dszero.engine.expert.layers import running_divided
from dszero.engine.expert.plan import ExpertPlan
from dszero.engine.mesh import Mesh
from dszero.engine.view import ShardView
from dszero.trainer import replicas
from dszero.trainer.run import Run


class ExpertRun(Run):
    def __init__(self, trainer: Trainer, settings: Settings, view: ShardView, mesh: Mesh) -> None:
        super().__init__(trainer, settings, view, mesh)
        self._plan, self._steps_need_all_ranks = ExpertPlan.of(self.module, mesh, settings.gathers_weights), True
        self._weights = list(self._plan.cuts())
        self._exchange = Exchange(self._plan, lambda: view.engine.layout if view.engine else None)

    @override
    def _lay_out_weights(self) -> None:
        self.mesh.across_pieces(), self.mesh.with_same_piece()
        keepers.divide(self.module, self._plan.cuts(), self.settings.gathers_weights, replicas.broadcast_weight)

    @override
    def _wrap_modules(self) -> None:
        with runtime.starting(self.device, {}):  # AutoEP communicates through DeepSpeed, also with no engine.
            self._while_running.enter_context(running_divided(self._plan, self._exchange.trip))
        super()._wrap_modules()

    @override
    def _new_engine(self, config: dict[str, Any], params: list[nn.Parameter], fp32_gradients: bool) -> Engine:
        engine = super()._new_engine(config, params, fp32_gradients)
        engine.after_autograd = self._exchange.end_step
        return engine

    @override
    def _describe_layout(self, facts: Facts) -> list[str]:
        return [*super()._describe_layout(facts), divided.describe(self.module, len(self._plan.layers))]

    @override
    def step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = super().step(step, *args, **kwargs)
        if not self.trainer.training and not all(map(divided.is_held, self._weights)):
            self._exchange.end_step()
        return output
