"""A shuffled loader that resumes in mid-epoch."""

import math
import os
from collections.abc import Iterator

import torch
from torch import Tensor

from dszero.namespaces import Trainer


def run_seed() -> int:
    """Returns the seed that `seed_everything` has set."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


class ShuffledBatches:
    """Yields this data-parallel rank's batches of `rows`, determined by the seed and the Trainer's batch count."""

    def __init__(self, rows: Tensor, batch_size: int, trainer: Trainer | None) -> None:
        self.rows = rows
        self.batch_size = batch_size
        self._trainer = trainer
        self._seed = run_seed()
        place = (trainer and trainer.distributed_sampler_kwargs) or {"num_replicas": 1, "rank": 0}
        self._dp_size = place["num_replicas"]
        self._dp_rank = place["rank"]
        self._share = math.ceil(len(rows) / self._dp_size)

    def __len__(self) -> int:
        return math.ceil(self._share / self.batch_size)

    def __iter__(self) -> Iterator[Tensor]:
        """Continues into the next shuffle if needed, so that a Lightning epoch may have any number of batches."""
        order = None
        start = self.state_dict()["served"]
        for served in range(start, start + len(self)):
            shuffle, index = divmod(served, len(self))
            if order is None or index == 0:
                order = self._order(shuffle)
            yield self.rows[order[index * self.batch_size : (index + 1) * self.batch_size]]

    def _order(self, shuffle: int) -> Tensor:
        order = torch.randperm(len(self.rows), generator=torch.Generator().manual_seed(self._seed + shuffle))
        return order[(torch.arange(self._share) * self._dp_size + self._dp_rank) % len(order)]

    def example_batch(self) -> Tensor:
        """Returns a batch for `stage="auto"` to profile."""
        return self.rows[: self.batch_size]

    def state_dict(self) -> dict[str, int]:
        return {"served": self._trainer.fit_loop.total_batch_idx + 1 if self._trainer else 0}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Does nothing: the Trainer restores the count. Lightning skips this after `estimated_stepping_batches`."""
