"""Runs all the models and optimizers of one Fabric on one `Runner`."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from dszero.config.resolve import Facts
from dszero.config.settings import Settings
from dszero.distributed import ranks
from dszero.distributed.dims import ParallelDims
from dszero.frontends.base import loss_scale_for
from dszero.parallel.context import Context
from dszero.runner import replication
from dszero.runner.runner import Runner
from dszero.state.params import owners, zero3
from dszero.state.view import ShardView
from dszero.utils.patching import do_nothing, replaced


class Container(nn.ModuleList):
    """The module that the engine sees. Fabric calls the models one by one, so its forward is whichever is due."""

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


class Models:
    """Fabric has no start or end of a run. So the runner starts at first use, and again when a model is added."""

    def __init__(
        self, settings: Settings, dims: ParallelDims, device: torch.device, precision: Any, local: int
    ) -> None:
        self.container = Container()
        self.view = ShardView(self.container, settings.optimizer_sharding)
        self.optimizers: list[Optimizer] = []
        self.loss_scale = loss_scale_for(precision, settings, device)
        self.runner: Runner | None = None
        self.unsynced: list[nn.Module] = []
        """The models that are inside `no_backward_sync`."""
        self._new_context = functools.partial(Context, settings, dims, device, self.view, steps_together=False)
        self._facts = functools.partial(Facts, precision=precision.precision)
        self._local_ranks = local
        self._buffers_are_due: set[nn.Module] = set()

    def add(self, model: nn.Module) -> None:
        self.stop(keeps_shards=True)
        self.container.append(model)
        self._buffers_are_due.add(model)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self.optimizers.append(optimizer)
        if self.runner:
            self.runner.set_optimizers(self.optimizers)

    def started(self) -> Runner:
        """Returns the runner, with its engine running. Every rank must make the first call."""
        trains = any(param.requires_grad for param in self.container.parameters()) if self._may_change() else True
        if self.runner is not None and trains and not self.runner.context.training:
            self.stop(keeps_shards=True)
        in_a_graph = []
        if self.runner is None:
            in_a_graph = self._in_a_graph()
            self.runner = self._new_runner(trains)
        if not self.view.in_step:
            self.runner.start()
        for param in filter(zero3.is_partitioned, in_a_graph):
            zero3.all_gather(param, self)
            self.runner.engine.keep_for_backward(param)
            zero3.release(param, self)
        return self.runner

    def _in_a_graph(self) -> list[nn.Parameter]:
        """Returns the unsharded weights that autograd holds, as for a penalty from before the first forward."""
        params: list[Any] = [param for param in self.container.parameters() if not owners.owner_of(param)]
        are_held = ranks.all_reduce_max([param._use_count() > 1 for param in params]) if params else []
        return [param for param, is_held in zip(params, are_held, strict=True) if is_held]

    def _may_change(self) -> bool:
        return self.runner is None or not self.runner.context.training

    def _new_runner(self, trains: bool) -> Runner:
        runner = Runner(self._new_context(trains), self._facts, self._local_ranks)
        with ExitStack() as on_failure:
            on_failure.callback(runner.stop, healthy=False)
            runner.loss_scale = self.loss_scale
            self.view.all_gathers_gradients = runner.settings.gather_gradients is True
            runner.shard(do_nothing, broadcasts=False)
            runner.set_optimizers(self.optimizers)
            runner.prepare(runner.plan.problems())
            on_failure.pop_all()
        return runner

    def forward(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        runner = self.started()
        if self.view.in_step:  # One model calls another.
            return model(*args, **kwargs)
        if model in self._buffers_are_due and runner.dims.world_size > 1:
            runner.context.order.end_step()
            replication.broadcast_buffers(model)
        # As in DDP, rank 0's buffers are broadcast before the forward that follows one with a gradient reduction.
        is_synced = torch.is_grad_enabled() and model not in self.unsynced
        (self._buffers_are_due.add if is_synced else self._buffers_are_due.discard)(model)

        def call(root: nn.Module, inputs: Any) -> Any:
            return root(lambda: model(*inputs[0], **inputs[1]))

        inputs = runner.schedule.share_batch((args, kwargs))
        return runner.forward(call, inputs, training=torch.is_grad_enabled(), broadcasts_buffers=False)

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        with replaced(self, "unsynced", [*self.unsynced, model]):
            yield

    def syncing(self) -> AbstractContextManager[None]:
        """The engine reduces for all models or none. An early reduction changes no result, so any model's wins."""
        trained = (model for model in self.container if any(param.requires_grad for param in model.parameters()))
        syncs = not self.unsynced or any(model not in self.unsynced for model in trained)
        return replaced(self.started(), "sync", syncs)

    def stop(self, keeps_shards: bool = False, healthy: bool = True) -> None:
        runner = self.runner
        self.runner = None
        if runner is not None:
            runner.stop(healthy, is_pause=keeps_shards)


class Wrapped(nn.Module):
    """Takes the place of `DistributedDataParallel` around one model."""

    def __init__(self, module: nn.Module, models: Models) -> None:
        super().__init__()
        self.module = module
        self._models = models

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._models.forward(self.module, args, kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        return self._models.no_sync(self.module)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy, such as one for a moving average, is the plain model."""
        return _identity, (self.module,)


def _identity(module: nn.Module) -> nn.Module:
    return module
