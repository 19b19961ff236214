"""Forks or spawns the ranks, and copies the trained weights back to the parent process."""

import functools
import multiprocessing
from collections.abc import Callable
from typing import Any

from typing_extensions import override

from dszero.distributed import ranks
from dszero.errors import DSZeroError, RankError
from dszero.frontends.trainer.launcher import supervised
from dszero.namespaces import Trainer, pl
from dszero.state.params import resharding


class MultiprocessLauncher(pl.strategies.launchers._MultiProcessingLauncher):
    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: Trainer | None = None, **kwargs: Any) -> Any:
        assert trainer is not None and trainer.lightning_module is not None
        errors = multiprocessing.get_context(self._start_method).SimpleQueue()
        try:
            on_a_rank = functools.partial(_on_a_rank, trainer, errors, function)
            result = super().launch(on_a_rank, *args, trainer=trainer, **kwargs)
        except Exception:
            if errors.empty():
                raise
            raise errors.get() from None  # torch's wrapper exception has the error only as text.
        trainer.strategy.connect(trainer.lightning_module)  # Lets the parent process save the weights.
        return result


def _on_a_rank(trainer: Trainer, errors: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        result = supervised(trainer, function, *args, **kwargs)
    except BaseException as error:
        if isinstance(error, DSZeroError) and not isinstance(error, RankError) and ranks.rank() == 0:
            errors.put(error)
        trainer.strategy.on_exception(error)
        trainer.strategy.teardown()
        raise
    resharding.unshard(trainer.lightning_module)  # This fits in memory, since the parent process has the full model.
    return result
