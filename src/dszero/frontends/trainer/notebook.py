"""Forks the ranks from a process that has no script to re-run, and copies the trained weights back to it."""

import multiprocessing
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from typing_extensions import override

from dszero.distributed import ranks
from dszero.errors import DSZeroError, RankError
from dszero.frontends.trainer.launcher import supervised
from dszero.state.params import resharding


class ForkLauncher(_MultiProcessingLauncher):
    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: Trainer | None = None, **kwargs: Any) -> Any:
        assert trainer is not None and trainer.lightning_module is not None
        module = trainer.lightning_module
        errors = multiprocessing.get_context("fork").SimpleQueue()

        def on_a_rank() -> Any:
            try:
                result = supervised(trainer, function, *args, **kwargs)
            except BaseException as error:
                if isinstance(error, DSZeroError) and not isinstance(error, RankError) and ranks.rank() == 0:
                    errors.put(error)
                trainer.strategy.on_exception(error)
                trainer.strategy.teardown()
                raise
            resharding.unshard(module)  # This fits in memory, since the parent process has the full model.
            return result

        try:
            result = super().launch(on_a_rank, trainer=trainer)
        except Exception:
            if errors.empty():
                raise
            raise errors.get() from None  # torch's wrapper exception has the error only as text.
        trainer.strategy.connect(module)  # Lets the parent process save the weights.
        return result
