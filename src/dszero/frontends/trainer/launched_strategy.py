"""The part of the strategy that starts the ranks, and ends them together on a failure or a signal."""

import atexit
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from lightning.fabric.utilities.imports import _IS_INTERACTIVE
from lightning.pytorch import Trainer
from typing_extensions import override

from dszero.distributed import ranks
from dszero.errors import CheckpointError, ConfigError, some
from dszero.frontends.trainer.launcher import Launcher, news_of_children
from dszero.frontends.trainer.loaders import RequireEqualLoaders
from dszero.frontends.trainer.notebook import ForkLauncher
from dszero.frontends.trainer.replica_strategy import ReplicaStrategy
from dszero.frontends.trainer.signals import StopOnSignal, flagging_signals
from dszero.launch.failures import Supervision
from dszero.launch.hydra_job import HydraJob
from dszero.launch.job import leave_the_ranks
from dszero.launch.torchrun import agents_store, fresh_part
from dszero.launch.workers import bound_workers

OTHER_PACKAGE = (
    "This Trainer comes from `pytorch_lightning`, whose classes are not those of `lightning.pytorch`. "
    "Import the Trainer, the module and the callbacks from `lightning.pytorch`."
)


class LaunchedStrategy(ReplicaStrategy):
    _supervision: Supervision | None = None
    _names_at_launch: set[str]
    _timeout: timedelta

    @override
    def _configure_launcher(self) -> None:
        if type(self.accelerator).__module__.startswith("pytorch_lightning."):
            raise ConfigError(OTHER_PACKAGE)
        assert self.cluster_environment is not None
        if self.settings.start_method == "fork":
            self._launcher = ForkLauncher(self, "fork")
        elif _IS_INTERACTIVE and self.num_processes > 1:
            raise ConfigError(
                "There is no script here to start the other ranks from. "
                "Use strategy='dszero_notebook', or DSZeroStrategy(start_method='fork')."
            )
        else:
            self._launcher = Launcher(self.cluster_environment, self.num_processes, self.num_nodes)

    def supervise(self, trainer: Trainer, call: Callable[[], Any]) -> Any:
        """The launcher runs each call of the Trainer through this, on each rank."""
        self._supervision = supervision = Supervision(self.root_device, news_of_children)
        self._names_at_launch = self._parameter_names()
        with flagging_signals(trainer, supervision.heartbeat), bound_workers():
            return supervision.run(call)

    @override
    def setup_distributed(self) -> None:
        ours = not dist.is_initialized()
        if ours and (store := agents_store(self._timeout)):
            rank, size, device = self.global_rank, self.world_size, self.root_device
            options: dict[str, Any] = {"timeout": self._timeout, "device_id": None if device.type == "cpu" else device}
            part = fresh_part(store, rank, size, self._timeout)
            dist.init_process_group(
                self._get_process_group_backend(), store=part, rank=rank, world_size=size, **options
            )
        super().setup_distributed()
        if ours:  # Before the launcher waits for the other ranks, which may be waiting for this one.
            atexit.unregister(leave_the_ranks)
            atexit.register(leave_the_ranks)
        # Making a group takes all ranks, which its first use may not wait for.
        for purpose in ("decisions", "lockstep", "loop"):
            ranks.host_group(purpose)
        if self._supervision:
            self._supervision.heartbeat.start()
        hydra = HydraJob.current()  # Under torchrun or srun, each rank runs the sweeper for itself.
        jobs = ranks.all_gather_object(tuple(hydra.overrides) if hydra and hydra.is_of_a_sweep else None)
        if len(set(jobs) - {None}) > 1:
            raise ConfigError("--multirun: the sweeper gave each rank another job. Set its seed.")

    def _guard(self, trainer: Trainer) -> None:
        """Once the model is built. Lightning tells a strategy too little of the loop, so this adds two callbacks."""
        if self.settings.start_method == "fork" and (built := self._parameter_names() ^ self._names_at_launch):
            raise ConfigError(
                f"start_method='fork' cannot return weights that only the ranks have built: {some(sorted(built))}. "
                "Build them in __init__, call model.configure_model() before the Trainer, or run a script."
            )
        if self._supervision:
            trainer.callbacks = [RequireEqualLoaders(), *trainer.callbacks, StopOnSignal(self._supervision.heartbeat)]  # type: ignore[attr-defined]

    def _unguard(self) -> None:
        trainer: Any = self.lightning_module._trainer if self.lightning_module else None
        if trainer is not None:
            ours = RequireEqualLoaders | StopOnSignal
            trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, ours)]
        self._supervision = None

    def _require_all_ranks(self) -> None:
        """For a save in `on_exception`."""
        if self._supervision and self._supervision.is_alone:
            raise CheckpointError("Cannot save after this error, since the other ranks have not met it too.")

    def _parameter_names(self) -> set[str]:
        return set(dict(self.lightning_module.named_parameters())) if self.lightning_module else set()
