"""A run in which each rank has its own batches, and only some of the experts."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch import nn
from typing_extensions import override

from dszero.config.resolve import Facts
from dszero.config.settings import Settings
from dszero.distributed.dims import SAME_SHARD, ParallelDims
from dszero.parallel.expert.dispatch import TokenDispatcher
from dszero.parallel.expert.layers import sharded_forwards
from dszero.parallel.expert.plan import ExpertPlan
from dszero.runner import replication
from dszero.runner.runner import Run
from dszero.state.params import model_parallel, owners
from dszero.state.view import ShardView
from dszero.zero import runtime
from dszero.zero.engine import Engine


class ExpertRun(Run):
    def __init__(self, trainer: Trainer, settings: Settings, view: ShardView, dims: ParallelDims) -> None:
        super().__init__(trainer, settings, view, dims)
        self._plan, self._steps_need_all_ranks = ExpertPlan.of(self.module, dims, settings.gathers_weights), True
        self._weights = list(self._plan.cuts())
        self._exchange = TokenDispatcher(self._plan, lambda: view.engine.layout if view.engine else None)

    @override
    def _lay_out_weights(self) -> None:
        self.dims.group("ep"), self.dims.group(*SAME_SHARD)
        owners.divide(self.module, self._plan.cuts(), self.settings.gathers_weights, replication.broadcast_weight)

    @override
    def _wrap_modules(self) -> None:
        with runtime.starting(self.device, {}):  # AutoEP communicates through DeepSpeed, also with no engine.
            self._while_running.enter_context(sharded_forwards(self._plan, self._exchange.dispatch))
        super()._wrap_modules()

    @override
    def _new_engine(self, config: dict[str, Any], params: list[nn.Parameter], fp32_gradients: bool) -> Engine:
        engine = super()._new_engine(config, params, fp32_gradients)
        engine.after_autograd = self._exchange.end_step
        return engine

    @override
    def _describe_layout(self, facts: Facts) -> list[str]:
        return [*super()._describe_layout(facts), model_parallel.describe(self.module, len(self._plan.layers))]

    @override
    def step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = super().step(step, *args, **kwargs)
        if not self.trainer.training and not all(map(model_parallel.is_gathered, self._weights)):
            self._exchange.end_step()
        return output
