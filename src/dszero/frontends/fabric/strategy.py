"""The strategy, which wires Fabric's calls to the `Runner` and to the checkpoints."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from dszero.checkpoint.manager import Checkpoints
from dszero.checkpoint.reading import read_on_all_ranks
from dszero.checkpoint.storage import PathLike
from dszero.errors import raise_problems
from dszero.frontends import joining
from dszero.frontends.base import ShardedStrategy
from dszero.frontends.fabric import checkpoints
from dszero.frontends.fabric.models import Models, Wrapped
from dszero.launch.failures import Supervision
from dszero.namespaces import fabric
from dszero.runner import replication
from dszero.runner.building import building_sharded, new_modules
from dszero.runner.footprint import weight_bytes
from dszero.state.params import owners
from dszero.state.view import ShardView
from dszero.utils.patching import do_nothing
from dszero.zero import capacity
from dszero.zero.loss_scale import DeepSpeedLossScale


class _Launcher(fabric.strategies.launchers._SubprocessScriptLauncher):
    @property
    @override
    def is_interactive_compatible(self) -> bool:
        return self.num_processes == 1

    @override
    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        joining.start_ranks(self)
        return function(*args, **kwargs)


class _SyncControl(fabric.strategies.strategy._BackwardSyncControl):
    @override
    def no_backward_sync(self, module: Any, enabled: bool) -> AbstractContextManager[None]:
        return module.no_sync() if enabled else nullcontext()


class DSZeroStrategy(ShardedStrategy, fabric.strategies.DDPStrategy):
    """Trains as Fabric's DDP does, with the models' state sharded. It takes `dszero.DSZeroStrategy`'s arguments."""

    multiprocess_launcher: Any = fabric.strategies.launchers._MultiProcessingLauncher
    _precision_argument = "precision"
    _models: Models

    def __init__(self, *, precision: Any = None, **arguments: Any) -> None:
        super().__init__(**{"precision_plugin": precision, **arguments})
        self._backward_sync_control = _SyncControl()
        raise_problems(self._problems())

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the run. A copy of a LightningModule includes its Fabric."""
        of_the_run = ("_models", "_loss_scale", "shard_view", "_checkpoints")
        return {name: value for name, value in vars(self).items() if name not in of_the_run}

    def _problems(self) -> Iterator[str]:
        settings = self.settings
        needs_a_trainer = {
            "stage='auto'": settings.is_auto,
            "pipeline.stages": settings.is_pipelined,
            "compile.method='deepcompile'": settings.compile.method == "deepcompile",
            "checkpoint.exclude_frozen": settings.checkpoint.exclude_frozen,
            "deepspeed.optimizer": settings.deepspeed.get("optimizer"),
            "deepspeed.scheduler": settings.deepspeed.get("scheduler"),
        }
        return (f"{name} needs a Trainer. Remove it for Fabric." for name, is_set in needs_a_trainer.items() if is_set)

    # Launch

    @override
    def _configure_launcher(self) -> None:
        if type(self.accelerator).__module__.startswith("lightning_fabric.") and type(self) is DSZeroStrategy:
            self.__class__ = importlib.import_module("dszero.frontends.fabric.standalone").DSZeroStrategy
        assert self.cluster_environment is not None
        if self.settings.start_method == "popen":
            joining.require_script(self.num_processes)
            self._launcher = _Launcher(self.cluster_environment, self.num_processes, self.num_nodes)
        else:
            self._launcher = self.multiprocess_launcher(self, self.settings.start_method)

    @override
    def _setup_distributed(self) -> None:
        self._set_world_ranks()
        with self._joining():
            super()._setup_distributed()
        self._check_ranks()
        Supervision(self.root_device, joining.child_failure).run_until_exit()
        if self.shard_view is None:
            self._models = Models(self.settings, self._dims, self.root_device, self.precision, self.num_processes)
            self._loss_scale = self._models.loss_scale
            self.shard_view = self._models.view
            self._checkpoints = Checkpoints(self.settings.checkpoint, self.shard_view)

    @override
    def teardown(self) -> None:
        """Stops the engine, and makes the models ordinary if they fit. Fabric itself never calls this."""
        if self.shard_view is not None:
            self.wait_for_checkpoint()
            self._models.stop(healthy=sys.exc_info()[1] is None)  # In a `finally`, this rank may be alone.
        super().teardown()

    @override
    def all_reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        return super().all_reduce(tensor, self._group_for(group), reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return super().all_gather(tensor, self._group_for(group), sync_grads)

    # Set-up

    @contextmanager
    @override
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        is_alone = self.world_size == 1 and self.root_device.type == "cpu"
        with ExitStack() as scope:
            if self.settings.gathers_weights and self._dims.is_only_data_parallel and not is_alone:
                self._models.stop(keeps_shards=True)
                built = nn.ModuleList()
                scope.enter_context(
                    building_sharded(built, lambda: self.settings, lambda: self._dims, self.root_device)
                )
                scope.enter_context(new_modules(built))
            scope.enter_context(super().module_init_context(empty_init))
            yield

    @override
    def module_to_device(self, module: nn.Module) -> None:
        """Leaves weights that will be sharded where they are, since the whole model may not fit on the device."""
        is_too_large = 2 * weight_bytes(module.parameters()) > capacity.free_bytes(self.root_device)
        params = set(module.parameters()) if self.settings.shards_weights and is_too_large else set()
        module._apply(lambda each: each if each in params or owners.owner_of(each) else each.to(self.root_device))

    @override
    def setup_module(self, module: nn.Module) -> Any:
        self._models.add(module)
        replication.broadcast_weights(module)
        replication.broadcast_buffers(module)
        return Wrapped(module, self._models)

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._models.add_optimizer(optimizer)
        return optimizer

    # Steps

    @override
    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        scale = self._loss_scale
        loss = tensor.float() * scale.value if isinstance(scale, DeepSpeedLossScale) else tensor
        with self._models.syncing():
            run = functools.partial(super().backward, loss, module, *args, **kwargs)
            self._models.started().backward(run, loss)

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        self._checkpoints.background.poll()
        closure = kwargs.pop("closure", None)
        runner = self._models.started()
        if closure is None and self._loss_scale is None:
            runner.engine.reduce_pending(None)
            return optimizer.step(**kwargs)
        return runner.step(optimizer, closure or do_nothing, do_nothing, **kwargs)

    @override
    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        norm = self._models.started().clip(optimizer, max_norm, by_value=False, order=float(norm_type))
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                f"The total norm of order {norm_type} for gradients is non-finite, so it cannot be clipped. "
                "To go on regardless, set `error_if_nonfinite=False`."
            )
        return norm

    @override
    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        self._models.started().clip(optimizer, clip_val, by_value=True)

    # Checkpoints

    @override
    def save_checkpoint(
        self, path: PathLike, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        self._checkpoints.background.finish()
        checkpoint = checkpoints.to_save(state, filter or {}, self._models.view)
        in_background = self.settings.checkpoint.async_save
        self._checkpoints.write(checkpoint, path, self.checkpoint_io, storage_options, in_background)

    @override
    def load_checkpoint(
        self, path: PathLike, state: Any = None, strict: bool = True, weights_only: bool | None = False
    ) -> dict[str, Any]:
        """The default of `weights_only` is that of Lightning before 2.6. Later versions always pass it."""
        view = self.shard_view or ShardView(nn.Module())  # There is none before `launch`.
        self.wait_for_checkpoint()
        targets = state.values() if isinstance(state, dict) else [state]
        if self.shard_view and any(target is each for target in targets for each in self._models.optimizers):
            self._models.started()  # So that each rank reads only its shards.
        plugin = self._checkpoint_io and self.checkpoint_io
        checkpoint = read_on_all_ranks(path, weights_only, plugin, of_a_trainer=False)
        return checkpoints.restore(checkpoint, state, strict, view)
