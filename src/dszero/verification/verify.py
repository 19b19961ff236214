"""Implements `dszero.verify`."""

import copy
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dszero.config.keys import AMOUNT, integer, require
from dszero.errors import ConfigError
from dszero.frontends.trainer.strategy import DSZeroStrategy
from dszero.namespaces import (
    DDPStrategy,
    LightningModule,
    fabric,
    is_module,
    namespace_of,
    pl,
    seed_everything,
)
from dszero.utils.environment import read_variables, restore_variables
from dszero.verification.report import Verification
from dszero.verification.trace import Comparison, Trace

_TOLERANCE_IN_FP32 = 1e-5
_TOLERANCE_IN_HALF = 2e-2
_LEAVES_NO_TRACE = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
_ONLY_TRAINS = {"limit_val_batches": 0, "num_sanity_val_steps": 0, "min_steps": None, "min_epochs": None}


def verify(
    model: LightningModule | Callable[[], LightningModule],
    data: Any = None,
    *,
    strategy: str | DSZeroStrategy = "dszero",
    steps: int = 5,
    tolerance: float | None = None,
    seed: int = 0,
    **trainer: Any,
) -> Verification:
    """Train `steps` steps under `strategy` and under DDP, and compare losses, gradient norms and weights.

    `model` is a module, which is copied, or a function that builds one. `data` is a loader, a data module, a function
    that gives either, or None if the module has its own. Further arguments are the Trainer's, such as `devices=2`.
    Like `Trainer.fit`, this starts the other ranks. The model must fit under DDP.
    """
    require("", steps=(steps, integer(1)), tolerance=(tolerance or 0, AMOUNT), seed=(seed, integer(0, 2**32 - 1)))
    names = pl.strategies.StrategyRegistry
    chosen = names.get(strategy) if isinstance(strategy, str) and strategy in names else strategy
    if not isinstance(chosen, DSZeroStrategy) or chosen.settings.start_method != "popen":
        raise ConfigError(f"strategy: {strategy!r} cannot be verified. Use dszero's, with start_method='popen'.")
    callbacks = trainer.pop("callbacks", None) or []
    flags = {"max_epochs": None if "max_steps" in trainer else steps, **trainer, **_LEAVES_NO_TRACE, **_ONLY_TRAINS}

    def train(strategy: DDPStrategy, trace: Trace) -> None:
        seed_everything(seed, workers=True, verbose=False)
        module = copy.deepcopy(model) if is_module(model) else model()
        lightning = namespace_of(module)
        is_data_module = isinstance(data, lightning.LightningDataModule)
        source = data() if callable(data) else copy.deepcopy(data) if is_data_module else data
        own = {
            "strategy": strategy,
            "logger": lightning.loggers.logger.DummyLogger(),
            "callbacks": [*copy.deepcopy(_affecting_training(callbacks, lightning.callbacks)), trace],
        }
        lightning.Trainer(**(flags | own)).fit(module, source)

    with _keeping_the_seed():
        first = Trace(steps, seed, not chosen.settings.is_pipelined)
        train(own := copy.copy(chosen), first)
        if not first.steps_taken:
            raise ConfigError("The run took no optimizer step, so there is nothing to compare. Check the data.")
        if tolerance is None:
            tolerance = _TOLERANCE_IN_FP32 if own.precision_plugin.precision == "32-true" else _TOLERANCE_IN_HALF
        reference = _reference(own)
        comparison = Comparison(first, tolerance)
        del own
        gc.collect()
        train(reference, comparison)
    return comparison.result()


@contextmanager
def _keeping_the_seed() -> Iterator[None]:
    before = read_variables("PL_GLOBAL_SEED", "PL_SEED_WORKERS")
    rng_states = fabric.utilities.seed._collect_rng_states()
    try:
        yield
    finally:
        fabric.utilities.seed._set_rng_states(rng_states)
        restore_variables(before)


def _affecting_training(callbacks: Any, stock: Any) -> list[Any]:
    unwanted = (stock.Checkpoint, stock.EarlyStopping, stock.ModelSummary, stock.ProgressBar)
    listed = callbacks if isinstance(callbacks, list) else [callbacks]
    return [each for each in listed if not isinstance(each, unwanted)]


def _reference(like: DSZeroStrategy) -> DDPStrategy:
    """Returns DDP on the same ranks. Ranks that share a batch under dszero get the same batch there too."""
    base = namespace_of(like).strategies.DDPStrategy
    kind = type("Reference", (base,), {"distributed_sampler_kwargs": like.distributed_sampler_kwargs})
    return kind(
        parallel_devices=like.parallel_devices,
        process_group_backend=like.process_group_backend,
        find_unused_parameters=True,
    )
