"""The fp32 master weights that the optimizer steps."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dszero.state.flat_shard import FlatShardSpec
from dszero.state.sharded_tensor import ShardedTensor


@dataclass(frozen=True)
class MasterShard:
    """This rank's share of one parameter that trains."""

    split: FlatShardSpec | None
    """None where every rank holds all of it."""
    shape: torch.Size
    master: Tensor
    """The fp32 weights that the optimizer steps here: a flat slice, or the whole."""

    def wrap(self, local: Tensor) -> Tensor:
        """A tensor of the parameter's shape, from this rank's share of it."""
        return local if self.split is None else ShardedTensor(local, self.split, self.shape)


def merge_edits(master: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """The master, but with the weight's value wherever that is no longer the master's rounding.

    An edit through `.data` leaves no version mark, so comparing is the only way to see it.
    """
    return torch.where(master.to(weight.dtype) == weight, master, weight, out=out)
