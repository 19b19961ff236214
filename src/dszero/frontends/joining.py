"""Starts the ranks, and initializes the process group on each."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from dszero.distributed import ranks
from dszero.errors import ConfigError
from dszero.launch.children import Children
from dszero.launch.hydra_job import HydraJob
from dszero.launch.job import Job, leave_process_group
from dszero.launch.torchrun import agents_store, fresh_part
from dszero.namespaces import fabric


def require_script(num_processes: int) -> None:
    if fabric.utilities.imports._IS_INTERACTIVE and num_processes > 1:
        raise ConfigError(
            "There is no script here to start the other ranks from. "
            "Use strategy='dszero_notebook', or DSZeroStrategy(start_method='fork')."
        )


def start_ranks(launcher: Any) -> None:
    """Starts the node's other ranks by re-running the script, as Lightning does, but for one Hydra job at a time."""
    cluster = launcher.cluster_environment
    cluster.validate_settings(num_devices=launcher.num_processes, num_nodes=launcher.num_nodes)
    if not cluster.creates_processes_externally:
        launcher._check_can_spawn_children()
        hydra = HydraJob.current()
        commands = [_command(hydra, rank) for rank in range(1, launcher.num_processes)]
        job = Job.current or Job()
        os.environ.update(
            MASTER_ADDR=cluster.main_address,
            MASTER_PORT=str(cluster.main_port),
            NODE_RANK=str(cluster.node_rank()),
            LOCAL_RANK="0",
            WORLD_SIZE=str(launcher.num_processes * launcher.num_nodes),
        )
        if commands:
            job.children = Children(commands, hydra.started_in if hydra else None)
    fabric.utilities.distributed._set_num_threads_if_needed(num_processes=launcher.num_processes)


def _command(hydra: HydraJob | None, rank: int) -> list[str]:
    command = list(fabric.strategies.launchers.subprocess_script._basic_subprocess_cmd())
    if hydra is None:
        return command
    program = command[: len(command) - len(sys.argv[1:])]
    if program[1] != "-m":  # Hydra may have changed the working directory.
        program[1] = os.path.join(hydra.started_in, sys.argv[0])  # noqa: PTH118
    return [*program, *hydra.arguments_for(rank)]


def child_failure() -> str | None:
    children = Job.current and Job.current.children
    return children.look() if children else None


@contextmanager
def joining(strategy: Any, timeout: timedelta) -> Iterator[None]:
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
    for purpose in ("decisions", "order", "loop", "branching"):
        ranks.host_group(purpose)


def require_same_sweep_job() -> None:
    hydra = HydraJob.current()  # Under torchrun or srun, each rank runs its own sweeper.
    jobs = ranks.all_gather_object(tuple(hydra.overrides) if hydra and hydra.is_of_a_sweep else None)
    if len(set(jobs) - {None}) > 1:
        raise ConfigError("--multirun: the sweeper gave each rank another job. Set its seed.")
