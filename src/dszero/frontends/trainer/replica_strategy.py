"""The ranks of a replica share a batch, so data is dealt out and results are reduced over the replicas."""

from typing import Any

import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from typing_extensions import override

from dszero.config.settings import Settings
from dszero.distributed import ranks
from dszero.distributed.dims import DATA_PARALLEL, ParallelDims


class ReplicaStrategy(DDPStrategy):
    settings: Settings

    @property
    def _dims(self) -> ParallelDims:
        return ParallelDims.of(self.settings.parallel, self.world_size, self.global_rank, self.settings.pipeline.stages)

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        if not self._dims.shares_batches:
            return super().distributed_sampler_kwargs
        return {"num_replicas": self._dims.dp, "rank": self._dims.dp_rank}

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        return super().reduce(tensor, group or self._replicas(), reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        # `LightningModule.all_gather` names the world where the user has named no group.
        return super().all_gather(tensor, self._replicas() if group in (None, dist.group.WORLD) else group, sync_grads)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return not ranks.any_rank(not decision) if all else ranks.any_rank(bool(decision))

    def _replicas(self) -> dist.ProcessGroup | None:
        return self._dims.group(*DATA_PARALLEL) if dist.is_initialized() else None
