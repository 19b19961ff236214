"""Starts the other ranks by re-running the script, as Lightning does, but for one Hydra job at a time."""

import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from lightning.fabric.strategies.launchers.subprocess_script import _basic_subprocess_cmd
from lightning.fabric.utilities.distributed import _set_num_threads_if_needed
from lightning.pytorch import Trainer
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from typing_extensions import override

from dszero.launch.children import Children
from dszero.launch.hydra_job import HydraJob
from dszero.launch.job import Job


class Launcher(_SubprocessScriptLauncher):
    @property
    @override
    def is_interactive_compatible(self) -> bool:
        return self.num_processes == 1

    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: Trainer | None = None, **kwargs: Any) -> Any:
        self.cluster_environment.validate_settings(num_devices=self.num_processes, num_nodes=self.num_nodes)
        if not self.cluster_environment.creates_processes_externally:
            self._start_children()
        _set_num_threads_if_needed(num_processes=self.num_processes)
        _note_failure(False)
        try:
            return supervised(trainer, function, *args, **kwargs)
        except BaseException:
            _note_failure(True)
            raise

    @override
    def kill(self, signum: int) -> None:
        children = Job.current and Job.current.children
        if children and signum == signal.SIGKILL:
            children.kill()
        for process in children.processes if children else ():
            process.send_signal(signum)

    def _start_children(self) -> None:
        self._check_can_spawn_children()
        hydra = HydraJob.current()
        cluster = self.cluster_environment
        commands = [_command(hydra, rank) for rank in range(1, self.num_processes)]
        job = Job.current or Job()
        os.environ.update(
            MASTER_ADDR=cluster.main_address,
            MASTER_PORT=str(cluster.main_port),
            NODE_RANK=str(cluster.node_rank()),
            LOCAL_RANK="0",
            WORLD_SIZE=str(self.num_processes * self.num_nodes),
        )
        if commands:
            job.children = Children(commands, hydra.started_in if hydra else None)


def supervised(trainer: Trainer | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    supervise = getattr(trainer and trainer.strategy, "supervise", lambda _, call: call())
    return supervise(trainer, lambda: function(*args, **kwargs))


def child_failure() -> str | None:
    children = Job.current and Job.current.children
    return children.look() if children else None


def _note_failure(has_failed: bool) -> None:
    if Job.current and Job.current.children:
        Job.current.children.parent_has_failed = has_failed


def _command(hydra: HydraJob | None, rank: int) -> list[str]:
    command = list(_basic_subprocess_cmd())
    if hydra is None:
        return command
    program = command[: len(command) - len(sys.argv[1:])]
    if program[1] != "-m":  # Hydra may have changed the working directory.
        program[1] = os.path.join(hydra.started_in, sys.argv[0])  # noqa: PTH118
    return [*program, *hydra.arguments_for(rank)]
