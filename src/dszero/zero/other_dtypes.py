"""Trains the parameters whose dtype is not the engine's, such as float64, complex, or an fp32 head on a bf16 model.

DeepSpeed's buffers have one dtype. It still partitions and all-gathers these weights at stage 3, as it does frozen
ones. Their gradients are reduced when the backward ends, and their masters and optimizer state are sharded evenly.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dszero.distributed import ranks
from dszero.state.flat_shard import FlatShardSpec
from dszero.state.masters import MasterShard, merge_edits
from dszero.state.params import zero3
from dszero.state.params.record import shape_of
from dszero.state.sharded_tensor import all_gather_in_place, local_shard
from dszero.utils.dtypes import master_dtype


class OtherDtypes:
    def __init__(self, params: Sequence[Tensor], is_sharded: bool, state_device: torch.device) -> None:
        self.shards: dict[Tensor, MasterShard] = {}
        for param in params:
            split = _split_of(param) if is_sharded else None
            master = _own_weight(param, split).to(state_device, master_dtype(param.dtype), copy=True)
            self.shards[param] = MasterShard(split, shape_of(param), master)

    def follow_edits(self) -> None:
        for param, shard in self.shards.items():
            merge_edits(shard.master, _own_weight(param, shard.split).to(shard.master.device), out=shard.master)

    def publish(self) -> None:
        """Copies the stepped masters to the weights. At stage 3, the engine's step must follow, to all-gather them."""
        for param, shard in self.shards.items():
            _own_weight(param, shard.split).copy_(shard.master)
            if shard.split and not zero3.is_partitioned(param):
                all_gather_in_place(param.data, shard.split)
            elif shard.split and (copy := zero3.gathered_copy(param)) is not None:
                local_shard(copy, shard.split).copy_(shard.master)  # Its release writes it back to the partition.


def _split_of(param: Tensor) -> FlatShardSpec:
    if zero3.is_partitioned(param):
        return zero3.sharded_weight(param).split
    return FlatShardSpec.even(param.numel(), ranks.world_size())


def _own_weight(param: Tensor, split: FlatShardSpec | None) -> Tensor:
    if zero3.is_partitioned(param):
        return zero3.sharded_weight(param).local
    if split is None:
        return param.data
    param.data = param.data.contiguous()
    return local_shard(param.data, split)
