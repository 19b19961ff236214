"""The fp32 master weights that the optimizer steps."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dszero.state.flat_shard import FlatShardSpec
from dszero.state.sharded_tensor import ShardedTensor


@dataclass(frozen=True)
class MasterShard:
    """This rank's shard of one trainable parameter."""

    split: FlatShardSpec | None
    """How the parameter is sharded, or None if it is replicated on every rank."""
    shape: torch.Size
    master: Tensor
    """The fp32 weights that the optimizer steps on this rank: a flat shard, or the full tensor."""

    def wrap(self, local: Tensor) -> Tensor:
        """Wraps this rank's shard in a tensor of the parameter's full shape."""
        return local if self.split is None else ShardedTensor(local, self.split, self.shape)

    def wrap_state(self, value: Any) -> Any:
        """Wraps an entry of the optimizer's state, if it has a value for each element of the shard."""
        return self.wrap(value) if isinstance(value, Tensor) and value.shape == self.master.shape else value


def merge_edits(master: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """Returns `master`, with the values of `weight` wherever `weight` no longer equals the rounded master.

    An edit through `.data` does not bump the version counter, so only a comparison can detect it.
    """
    return torch.where(master.to(weight.dtype) == weight, master, weight, out=out)
