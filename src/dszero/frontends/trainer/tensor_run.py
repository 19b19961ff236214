"""A run in which the ranks that share a batch each have a piece of the large layers."""

from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from dszero.config.resolve import Facts
from dszero.config.settings import Settings
from dszero.distributed.dims import ParallelDims
from dszero.frontends.trainer.shared_run import SharedRun
from dszero.parallel.tensor import audit
from dszero.parallel.tensor.layers import sharded_forwards
from dszero.parallel.tensor.plan import Plan
from dszero.runner import replication
from dszero.state.params import model_parallel, owners
from dszero.state.view import ShardView
from dszero.zero import runtime
from dszero.zero.engine import Engine


class TensorRun(SharedRun):
    def __init__(self, trainer: Trainer, settings: Settings, view: ShardView, dims: ParallelDims) -> None:
        super().__init__(trainer, settings, view, dims)
        self._plan, self._is_audited = Plan.of(self.module, dims), False

    @override
    def _lay_out_weights(self) -> None:
        owners.divide(self.module, self._plan.cuts(), self.settings.gathers_weights, replication.broadcast_weight)

    @override
    def _wrap_modules(self) -> None:
        with runtime.starting(self.device, {}):  # Its operators communicate through DeepSpeed, also with no engine.
            self._while_running.enter_context(sharded_forwards(self._plan))
        if self._plan.is_the_users and self.training:
            self._while_running.enter_context(audit.comparing_blocks(self._plan, self.view))
        super()._wrap_modules()

    @override
    def _new_engine(self, config: dict[str, Any], params: list[nn.Parameter], fp32_gradients: bool) -> Engine:
        self._lay_out_weights()  # The user may have added a layer.
        return super()._new_engine(config, params, fp32_gradients)

    @override
    def _describe_layout(self, facts: Facts) -> list[str]:
        return [*super()._describe_layout(facts), model_parallel.describe(self.module, len(self._plan.layers))]

    @override
    def backward(self, loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().backward(loss, optimizer, *args, **kwargs)
        if not self._is_audited and self.view.readable:
            self._is_audited = True
            audit.require_equal_copies(self._plan)
        return loss
