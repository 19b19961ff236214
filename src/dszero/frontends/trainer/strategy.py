"""The strategy: each of Lightning's hooks, handed to the part that does the work."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.plugins import ClusterEnvironment
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import CheckpointIO, Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from dszero.checkpoint.full import AtomicCheckpointIO
from dszero.checkpoint.manager import Checkpoints
from dszero.checkpoint.storage import PathLike
from dszero.checkpoint.tree import OURS
from dszero.config.settings import Settings, parse_settings
from dszero.errors import CheckpointError, ConfigError, NonFiniteError, PipelineError, StepError, raise_problems
from dszero.frontends.trainer import auto, checks, file_sections
from dszero.frontends.trainer.compiled_run import CompiledRun
from dszero.frontends.trainer.expert_run import ExpertRun
from dszero.frontends.trainer.facts import HALF_DTYPES
from dszero.frontends.trainer.launched_strategy import LaunchedStrategy
from dszero.frontends.trainer.micro_batches.splitter import PipelineRun
from dszero.frontends.trainer.sequence_run import SequenceRun
from dszero.frontends.trainer.stepper import Stepper
from dszero.frontends.trainer.tensor_run import TensorRun
from dszero.runner.building import building_sharded
from dszero.runner.runner import Run
from dszero.state.view import ShardView
from dszero.zero.loss_scale import DeepSpeedLossScale
from dszero.zero.optim.routing import route_step
from dszero_configs.schema import CheckpointConfig, CompileConfig, OffloadConfig, ParallelConfig, PipelineConfig

_RAISED_ON_EVERY_RANK = (ConfigError, CheckpointError, NonFiniteError)


def _kind_of_run(settings: Settings) -> type[Run]:
    if settings.is_pipelined:
        return PipelineRun
    if settings.parallel.tensor > 1:
        return TensorRun
    if settings.parallel.expert > 1:
        return ExpertRun
    if settings.parallel.sequence > 1:
        return SequenceRun
    return Run if settings.compile.method == "none" else CompiledRun


class DSZeroStrategy(LaunchedStrategy):
    """Trains as DDP does, with the model's state sharded by DeepSpeed. `docs/settings.md` describes the arguments."""

    strategy_name = "dszero"

    def __init__(
        self,
        *,
        stage: int | str | None = None,
        offload: OffloadConfig | Mapping[str, Any] | None = None,
        pipeline: PipelineConfig | Mapping[str, Any] | None = None,
        parallel: ParallelConfig | Mapping[str, Any] | None = None,
        compile: CompileConfig | Mapping[str, Any] | None = None,
        activation_checkpointing: bool | str | Sequence[str | type] = False,
        checkpoint: CheckpointConfig | Mapping[str, Any] | None = None,
        gather_gradients: bool | str = "auto",
        optimizer_sharding: str = "auto",
        deepspeed: Mapping[str, Any] | PathLike | None = None,
        timeout: timedelta | float | None = None,
        start_method: str = "popen",
        process_group_backend: str | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        **unknown: Any,
    ) -> None:
        ours = {
            "stage": stage,
            "offload": offload,
            "pipeline": pipeline,
            "parallel": parallel,
            "compile": compile,
            "activation_checkpointing": activation_checkpointing,
            "checkpoint": checkpoint,
            "gather_gradients": gather_gradients,
            "optimizer_sharding": optimizer_sharding,
            "deepspeed": deepspeed,
            "start_method": start_method,
        }
        lightnings: dict[str, Any] = {
            "process_group_backend": process_group_backend,
            "cluster_environment": cluster_environment,
            "accelerator": accelerator,
            "parallel_devices": parallel_devices,
            "checkpoint_io": checkpoint_io,
            "precision_plugin": precision_plugin,
        }
        self.settings = self._given = parse_settings({**ours, "timeout": timeout, **unknown}, lightnings)
        self.shard_view: ShardView | None = None
        self._run: Run | None = None
        self._stepper: Stepper | None = None
        self._config: dict[str, Any] | None = None
        self._compile_report: dict[str, Any] = {}
        self._healthy = True
        super().__init__(timeout=self.settings.timeout or dist.constants.default_pg_timeout, **lightnings)

    @property
    def engine(self) -> Any:
        """The live `DeepSpeedEngine`, or None while there is none."""
        engine = self.shard_view.engine if self.shard_view else None
        return engine.deepspeed if engine else None

    @property
    def deepspeed_config(self) -> dict[str, Any] | None:
        """The dict that the latest engine was given."""
        return (self._run and self._run.config) or self._config

    @property
    def loss_scale(self) -> float | None:
        """What the loss is multiplied by in fp16. None in any other precision."""
        return self._stepper.scale if self._stepper else None

    @property
    def clipped(self) -> Tensor | None:
        """Whether clipping cut the gradients of the latest step. None if none was asked for."""
        return self._stepper.clipped if self._stepper else None

    @property
    def stage_times(self) -> list[dict[str, float]]:
        """For each stage of this rank's pipeline, the seconds of "compute" and of "wait" in the last training batch."""
        return self._run.stage_times if self._run else []

    @property
    def compile_report(self) -> dict[str, Any]:
        """What the compiler has done on this rank, in the present or the latest run. See `docs/compiling.md`."""
        return self._run.compile_report() if self._run else self._compile_report

    def wait_for_checkpoint(self) -> None:
        """Return when a background save is whole, or raise its failure. Every rank must call this."""
        if self.shard_view is not None:
            self._checkpoints.background.finish()

    # Set-up and teardown

    @override
    def connect(self, model: LightningModule) -> None:
        super().connect(model)
        self._healthy, self.settings = True, self._given
        if self.shard_view is None or self.shard_view.module is not model:
            self.shard_view = ShardView(model, self.settings.optimizer_sharding)
            self._checkpoints = Checkpoints(self.settings.checkpoint, self.shard_view)
        file_sections.lend_optimizer(model, self.settings.deepspeed)

    @override
    def setup_distributed(self) -> None:
        super().setup_distributed()
        raise_problems(self._dims.problems())
        self._replicas()

    @contextmanager
    @override
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        # For `Trainer.init_module`, whose model may not fit on the device. `configure_model` builds there in slices.
        on_host = self.settings.shards_weights
        with super().tensor_init_context(empty_init), torch.device("cpu") if on_host else self.root_device:
            yield

    @override
    def model_sharded_context(self) -> AbstractContextManager[None]:  # type: ignore[override]
        assert self.lightning_module is not None
        if not self.settings.shards_weights or (self.world_size == 1 and self.root_device.type == "cpu"):
            return nullcontext()
        return building_sharded(self.lightning_module, self._settle, self._dims, self.root_device)

    def _settle(self) -> Settings:
        """The settings of this run, which with `stage="auto"` can be chosen once the model exists."""
        if self.settings is self._given and self._given.is_auto:
            assert self.lightning_module is not None
            self.settings = auto.choose(self.lightning_module.trainer, self._given)
        return self.settings

    @override
    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None and self.shard_view is not None and self.model is not None
        self.accelerator.setup(trainer)
        self._note_built_weights()
        self._settle()
        if trainer.state.fn == TrainerFn.FITTING and self._layer_sync:
            self._layer_sync.apply(self.model)
        self._run = _kind_of_run(self.settings)(trainer, self.settings, self.shard_view, self._dims)
        self._run.set_up()
        self.setup_precision_plugin()
        if self._run.stepper:
            self._stepper = self._run.stepper
            self._checkpoints.note_what_trains()
        self._guard(trainer)

    @DDPStrategy.optimizers.setter  # type: ignore[attr-defined]
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        DDPStrategy.optimizers.fset(self, optimizers)  # type: ignore[attr-defined]
        if self.shard_view is not None:
            self.shard_view.optimizers = list(map(checks.unwrapped, optimizers))
            for optimizer in self.shard_view.optimizers:
                route_step(optimizer)

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        # Lightning's only call to the strategy between restoring a checkpoint and running the loop.
        if args == ("run-stage",) and self._run:
            self._run.ensure_engine()
        super().barrier(*args, **kwargs)

    @override
    def on_train_start(self) -> None:
        self._running.ensure_engine()
        self._running.announce()

    @override
    def on_exception(self, exception: BaseException) -> None:
        auto.note_if_out_of_memory(exception)
        # In evaluation, the replicas of a pipeline do not hear from each other.
        is_local = isinstance(exception, PipelineError) and not self._running.trainer.training
        is_local = (is_local or isinstance(exception, StepError)) and self._dims.dp > 1
        self._healthy = isinstance(exception, _RAISED_ON_EVERY_RANK) and not is_local

    @override
    def teardown(self) -> None:
        run, self._run = self._run, None
        try:
            self.wait_for_checkpoint()
        except Exception as error:
            if self._healthy:
                raise
            rank_zero_warn(str(error))  # The exception that ends the run matters more.
        finally:
            if run is not None:
                self._config, self._compile_report = run.config or self._config, run.compile_report()
                run.stop(self._healthy)
            if self.lightning_module is not None:
                file_sections.take_back_optimizer(self.lightning_module)
            self._unguard()
            super().teardown()

    @property
    def _running(self) -> Run:
        assert self._run is not None
        return self._run

    # Steps

    @override
    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        # A callback may call this too, and on one rank alone.
        in_loop = self._run is not None and self._run.module._current_fx_name == "batch_to_device"
        batch = super().batch_to_device(batch, device, dataloader_idx)
        return self._running.share_batch(batch) if in_loop else batch

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._checkpoints.background.poll()

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        self._running.ensure_engine()
        return self._running.step(super().training_step, *args, **kwargs)

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        return self._running.step(super().validation_step, *args, **kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        return self._running.step(super().test_step, *args, **kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._running.step(super().predict_step, *args, **kwargs)

    @contextmanager
    @override
    def block_backward_sync(self) -> Iterator[None]:
        assert self._stepper is not None
        before, self._stepper.sync = self._stepper.sync, False
        try:
            yield
        finally:
            self._stepper.sync = before

    @override
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        return self._running.backward(closure_loss, optimizer, *args, **kwargs)

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        assert self._stepper is not None
        self._running.ensure_engine()
        return self._stepper.step(optimizer, closure, **kwargs)

    @override
    def on_validation_start(self) -> None:
        trainer = self._running.trainer
        self._running.begin_evaluation(
            trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        )

    @override
    def on_test_start(self) -> None:
        self._running.begin_evaluation(self._running.trainer.num_test_batches)

    @override
    def on_predict_start(self) -> None:
        self._running.begin_evaluation(self._running.trainer.num_predict_batches)

    @override
    def on_validation_end(self) -> None:
        self._running.end_evaluation()

    on_test_end = on_predict_end = on_validation_end

    # Checkpoints

    @property
    @override
    def checkpoint_io(self) -> CheckpointIO:
        return AtomicCheckpointIO() if self._checkpoint_io is None else super().checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._require_all_ranks()
        if self._run:
            self._run.share_buffers()
        return self._checkpoints.module_state()

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._checkpoints.optimizer_state(optimizer, super().optimizer_state(optimizer))

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: PathLike, storage_options: Any = None) -> None:
        if self._own_loss_scale and "optimizer_states" in checkpoint:
            checkpoint = {**checkpoint, OURS: {"loss_scale": self._own_loss_scale.state_dict()}}
        # Outside a run there is no training to overlap with, and nothing that would wait for the save.
        in_background = self.settings.checkpoint.async_save and self._run is not None
        self._checkpoints.save(checkpoint, filepath, self.checkpoint_io, storage_options, in_background)

    @override
    def remove_checkpoint(self, filepath: PathLike) -> None:
        self._checkpoints.background.after_success(functools.partial(super().remove_checkpoint, filepath))

    @override
    def load_checkpoint(self, checkpoint_path: PathLike, weights_only: bool | None = None) -> dict[str, Any]:
        assert self.shard_view is not None
        self.shard_view.attach()
        self._note_built_weights()
        return self._checkpoints.load(checkpoint_path, weights_only, self._checkpoint_io and self.checkpoint_io)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._checkpoints.load_module(checkpoint, strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self._checkpoints.restore_what_trains(checkpoint)
        self._running.ensure_engine()
        self._checkpoints.load_optimizers(checkpoint)
        if self._own_loss_scale:
            self._own_loss_scale.load_state_dict(checkpoint.get(OURS, {}).get("loss_scale", {}))

    def _note_built_weights(self) -> None:
        self._checkpoints.note_built_weights(HALF_DTYPES.get(self.precision_plugin.precision))

    @property
    def _own_loss_scale(self) -> DeepSpeedLossScale | None:
        """Lightning saves the scale of 16-mixed itself."""
        scale = self._stepper.loss_scale if self._stepper else None
        return scale if isinstance(scale, DeepSpeedLossScale) else None
