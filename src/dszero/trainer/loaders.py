"""A rank that runs out of training batches first would leave the others waiting for its gradients."""

import math
from typing import Any, NoReturn

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from dszero.engine import ranks
from dszero.errors import ConfigError, some


class RequireEqualLoaders(Callback):
    _has_no_length = False

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fetcher = trainer.fit_loop._data_fetcher
        is_empty = trainer.num_training_batches == math.inf and fetcher.done and not fetcher.fetched  # type: ignore[union-attr]
        counts = ranks.from_all(0 if is_empty else trainer.num_training_batches)
        self._has_no_length = any(ranks.from_all(fetcher is not None and fetcher.length is None))
        steps_left = trainer.max_steps - trainer.global_step if trainer.max_steps >= 0 else math.inf
        needed = trainer.fit_loop.epoch_loop.batch_progress.current.ready + steps_left * trainer.accumulate_grad_batches
        if len(set(counts)) > 1 and needed >= min(counts):
            _refuse([f"{count} batches" if count < math.inf else "no known end" for count in counts])

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.fit_loop._last_train_dl_reload_epoch == trainer.current_epoch > 0:
            self.on_train_start(trainer, pl_module)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        is_last = trainer.is_last_batch  # Lightning fetches one ahead from a loader that has no length.
        if self._has_no_length and ranks.maximum([is_last, not is_last]) == [1, 1]:
            _refuse([f"{batch_idx + 1} batches" if each else "more" for each in ranks.from_all(is_last)])


def _refuse(lengths: list[str]) -> NoReturn:
    having: dict[str, list[str]] = {}
    for rank, length in enumerate(lengths):
        having.setdefault(length, []).append(str(rank))
    found = "; ".join(f"rank {some(members)} has {length}" for length, members in having.items())
    raise ConfigError(
        f"train_dataloader: the ranks need equally many batches, but {found}. "
        "Pad or cut the data, or set limit_train_batches to the smallest count."
    )
