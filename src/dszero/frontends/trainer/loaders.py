"""Checks that all ranks have the same number of training batches. Otherwise the gradient reduction would hang."""

import math
from typing import Any, NoReturn

from typing_extensions import override

from dszero.distributed import ranks
from dszero.errors import ConfigError, some
from dszero.namespaces import LightningModule, PortableCallback, Trainer, fabric

_MORE = -1


class RequireEqualLoaders(PortableCallback):
    _is_a_stream = False

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fetcher: Any = trainer.fit_loop._data_fetcher
        is_empty = trainer.num_training_batches == math.inf and fetcher.done and not fetcher.fetched
        counts = ranks.all_gather_object(0 if is_empty else trainer.num_training_batches)
        loaders = trainer.fit_loop._combined_loader.flattened  # type: ignore[union-attr]
        self._is_a_stream = ranks.any_rank(
            fetcher.length is None or any(map(fabric.utilities.data.has_iterable_dataset, loaders))
        )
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
        # Lightning prefetches one batch from a loader that has no length.
        self._require_alike(batch_idx + 1 if trainer.is_last_batch else _MORE)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Compares the final batch counts, since an iterable dataset may be shorter than its reported length."""
        self._require_alike(trainer.fit_loop.epoch_loop.batch_idx + 1, has_ended=True)

    def _require_alike(self, count: int, has_ended: bool = False) -> None:
        if self._is_a_stream and not ranks.are_equal(2 * count + has_ended, "loop"):
            counts = ranks.all_gather_object(count, ranks.host_group("loop"))
            _refuse(["more" if each == _MORE else f"{each} batches" for each in counts])


def _refuse(lengths: list[str]) -> NoReturn:
    having: dict[str, list[str]] = {}
    for rank, length in enumerate(lengths):
        having.setdefault(length, []).append(str(rank))
    found = "; ".join(f"rank {some(members)} has {length}" for length, members in having.items())
    raise ConfigError(
        f"train_dataloader: the ranks need equally many batches, but {found}. "
        "Pad or cut the data, or set limit_train_batches to the smallest count."
    )
