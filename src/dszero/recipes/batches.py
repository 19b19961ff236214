"""A shuffled loader that resumes in mid-epoch."""

import math
import os
from collections.abc import Iterator

import torch
from torch import Tensor


def run_seed() -> int:
    """As `seed_everything` has set it."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


class ShuffledBatches:
    """This replica's batches of `rows`. Which comes next follows from the seed and from how many have been served."""

    def __init__(self, rows: Tensor, batch_size: int, seed: int, served: int, num_replicas: int, rank: int) -> None:
        self.rows, self.batch_size, self._served = rows, batch_size, served
        self._seed, self._replicas, self._replica = seed, num_replicas, rank
        self._share = math.ceil(len(rows) / num_replicas)

    def __len__(self) -> int:
        return math.ceil(self._share / self.batch_size)

    def __iter__(self) -> Iterator[Tensor]:
        """It goes on into the next shuffle, so that any number of batches may count as Lightning's epoch."""
        order = None
        for _ in range(len(self)):
            shuffle, index = divmod(self._served, len(self))
            if order is None or index == 0:
                order = self._order(shuffle)
            self._served += 1
            yield self.rows[order[index * self.batch_size : (index + 1) * self.batch_size]]

    def _order(self, shuffle: int) -> Tensor:
        order = torch.randperm(len(self.rows), generator=torch.Generator().manual_seed(self._seed + shuffle))
        return order[(torch.arange(self._share) * self._replicas + self._replica) % len(order)]

    def example_batch(self) -> Tensor:
        """For `stage="auto"`."""
        return self.rows[: self.batch_size]

    def state_dict(self) -> dict[str, int]:
        return {"served": self._served}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._served = state["served"]
