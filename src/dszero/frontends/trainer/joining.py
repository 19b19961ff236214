"""Chooses the launcher and initializes the process group on each rank."""

import atexit
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist
from lightning.fabric.utilities.imports import _IS_INTERACTIVE
from lightning.pytorch.strategies import DDPStrategy

from dszero.distributed import ranks
from dszero.errors import ConfigError
from dszero.frontends.trainer.launcher import Launcher
from dszero.frontends.trainer.notebook import ForkLauncher
from dszero.launch.hydra_job import HydraJob
from dszero.launch.job import leave_process_group
from dszero.launch.torchrun import agents_store, fresh_part

OTHER_PACKAGE = (
    "This Trainer comes from `pytorch_lightning`, whose classes are not those of `lightning.pytorch`. "
    "Import the Trainer, the module and the callbacks from `lightning.pytorch`."
)


def create_launcher(strategy: DDPStrategy, start_method: str) -> Launcher | ForkLauncher:
    if type(strategy.accelerator).__module__.startswith("pytorch_lightning."):
        raise ConfigError(OTHER_PACKAGE)
    if start_method == "fork":
        return ForkLauncher(strategy, "fork")
    if _IS_INTERACTIVE and strategy.num_processes > 1:
        raise ConfigError(
            "There is no script here to start the other ranks from. "
            "Use strategy='dszero_notebook', or DSZeroStrategy(start_method='fork')."
        )
    assert strategy.cluster_environment is not None
    return Launcher(strategy.cluster_environment, strategy.num_processes, strategy.num_nodes)


@contextmanager
def joining(strategy: DDPStrategy, timeout: timedelta) -> Iterator[None]:
    """Wraps Lightning's own call of `init_process_group`."""
    is_ours = not dist.is_initialized()
    if is_ours and (store := agents_store(timeout)):
        rank = strategy.global_rank
        size = strategy.world_size
        dist.init_process_group(
            strategy._get_process_group_backend(),
            store=fresh_part(store, rank, size, timeout),
            rank=rank,
            world_size=size,
            timeout=timeout,
            device_id=None if strategy.root_device.type == "cpu" else strategy.root_device,
        )
    yield
    if is_ours:  # Leave the group before the launcher waits for the other ranks, which may be waiting for us.
        atexit.unregister(leave_process_group)
        atexit.register(leave_process_group)
    # Create the groups now: creation is a collective op, and not every rank may reach their first use.
    for purpose in ("decisions", "order", "loop"):
        ranks.host_group(purpose)


def require_same_sweep_job() -> None:
    hydra = HydraJob.current()  # Under torchrun or srun, each rank runs its own sweeper.
    jobs = ranks.all_gather_object(tuple(hydra.overrides) if hydra and hydra.is_of_a_sweep else None)
    if len(set(jobs) - {None}) > 1:
        raise ConfigError("--multirun: the sweeper gave each rank another job. Set its seed.")
