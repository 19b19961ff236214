"""Implements `dszero.verify`."""

import copy
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.fabric.utilities.seed import _collect_rng_states, _set_rng_states
from lightning.pytorch import LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelSummary, ProgressBar
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from typing_extensions import override

from dszero.config.keys import AMOUNT, integer, require
from dszero.errors import ConfigError
from dszero.frontends.trainer.strategy import DSZeroStrategy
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
    chosen = StrategyRegistry.get(strategy) if isinstance(strategy, str) and strategy in StrategyRegistry else strategy
    if not isinstance(chosen, DSZeroStrategy) or chosen.settings.start_method != "popen":
        raise ConfigError(f"strategy: {strategy!r} cannot be verified. Use dszero's, without start_method='fork'.")
    callbacks = trainer.pop("callbacks", None) or []
    unwanted = (Checkpoint, EarlyStopping, ModelSummary, ProgressBar)
    callbacks = [
        each for each in (callbacks if isinstance(callbacks, list) else [callbacks]) if not isinstance(each, unwanted)
    ]
    flags = {"max_epochs": None if "max_steps" in trainer else steps, **trainer, **_LEAVES_NO_TRACE, **_ONLY_TRAINS}

    def train(strategy: DDPStrategy, trace: Trace, **own: Any) -> None:
        seed_everything(seed, workers=True, verbose=False)
        module = copy.deepcopy(model) if isinstance(model, LightningModule) else model()
        source = data() if callable(data) else copy.deepcopy(data) if isinstance(data, LightningDataModule) else data
        own |= {"strategy": strategy, "logger": DummyLogger(), "callbacks": [*copy.deepcopy(callbacks), trace]}
        Trainer(**(flags | own)).fit(module, source)

    with _keeping_the_seed():
        train(own := copy.copy(chosen), first := Trace(steps, seed, not chosen.settings.is_pipelined))
        if not first.steps_taken:
            raise ConfigError("The run took no optimizer step, so there is nothing to compare. Check the data.")
        if tolerance is None:
            tolerance = _TOLERANCE_IN_FP32 if own.precision_plugin.precision == "32-true" else _TOLERANCE_IN_HALF
        reference = _Reference(own)
        comparison = Comparison(first, tolerance)
        del own
        gc.collect()
        train(reference, comparison)
    return comparison.result()


@contextmanager
def _keeping_the_seed() -> Iterator[None]:
    before = read_variables("PL_GLOBAL_SEED", "PL_SEED_WORKERS")
    rng_states = _collect_rng_states()
    try:
        yield
    finally:
        _set_rng_states(rng_states)
        restore_variables(before)


class _Reference(DDPStrategy):
    """Runs DDP on the same ranks. Ranks that share a batch under dszero get the same batch here too."""

    def __init__(self, like: DSZeroStrategy) -> None:
        super().__init__(
            parallel_devices=like.parallel_devices,
            process_group_backend=like.process_group_backend,
            find_unused_parameters=True,
        )
        self._sampler = like.distributed_sampler_kwargs

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return self._sampler
