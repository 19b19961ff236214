"""Launches each call of the Trainer, under supervision, on ranks that re-run the script."""

import signal
from collections.abc import Callable
from typing import Any

from typing_extensions import override

from dszero.frontends.joining import start_ranks
from dszero.launch.job import Job
from dszero.namespaces import Trainer, pl


class Launcher(pl.strategies.launchers._SubprocessScriptLauncher):
    @property
    @override
    def is_interactive_compatible(self) -> bool:
        return self.num_processes == 1

    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: Trainer | None = None, **kwargs: Any) -> Any:
        start_ranks(self)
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


def supervised(trainer: Trainer | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    supervise = getattr(trainer and trainer.strategy, "supervise", lambda _, call: call())
    return supervise(trainer, lambda: function(*args, **kwargs))


def _note_failure(has_failed: bool) -> None:
    if Job.current and Job.current.children:
        Job.current.children.parent_has_failed = has_failed
