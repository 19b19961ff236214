"""Describes how the parallel axes shard one parameter."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from dszero.distributed.dims import MODEL_PARALLEL, SAME_SHARD, SAME_STAGE, ParallelDims
from dszero.state.flat_shard import FlatShardSpec


@dataclass(frozen=True)
class Replicate:
    """Each rank along the axis holds a full copy."""


@dataclass(frozen=True)
class Shard:
    """Each rank along the axis holds an equal shard of dimension `dim`."""

    dim: int
    sections: int = 1
    """Number of fused sections in `dim`, such as queries, keys and values. Each section is sharded separately."""


@dataclass(frozen=True)
class OnRanks:
    """Only the ranks at `indices` along the axis hold the tensor, in full. The first owns its optimizer state."""

    indices: tuple[int, ...]


@dataclass(frozen=True)
class FlatShard:
    """ZeRO-3 placement: each rank holds an equal slice of the flattened tensor, after sharding along the other axes."""


Placement = Replicate | Shard | OnRanks | FlatShard


@dataclass(frozen=True)
class ParamSpec:
    """A parameter's full shape, and its placement on each axis that has one."""

    shape: torch.Size
    dims: ParallelDims
    placements: Mapping[str, Placement] = field(default_factory=dict)

    def placed(self, axis: str, placement: Placement) -> "ParamSpec":
        return dataclasses.replace(self, placements={**self.placements, axis: placement})

    @functools.cached_property
    def model_placement(self) -> Placement | None:
        """The placement on the tensor- or expert-parallel axis."""
        return next((self.placements[axis] for axis in MODEL_PARALLEL if axis in self.placements), None)

    @functools.cached_property
    def is_model_sharded(self) -> bool:
        return isinstance(self.model_placement, Shard | OnRanks)

    @property
    def stages(self) -> tuple[int, ...]:
        """The pipeline stages that hold the parameter. Empty without a pipeline."""
        placement = self.placements.get("pp")
        return placement.indices if isinstance(placement, OnRanks) else ()

    @functools.cached_property
    def local_shape(self) -> torch.Size:
        """The shape of this rank's model-parallel shard, before ZeRO partitions it."""
        match self.model_placement:
            case Shard(dim):
                count = self.dims.size(*MODEL_PARALLEL)
                return torch.Size(size // count if each == dim else size for each, size in enumerate(self.shape))
            case OnRanks(indices) if self.dims.index(*MODEL_PARALLEL) not in indices:
                return torch.Size([0])
        return self.shape

    def over_all_ranks(self, zero: FlatShardSpec) -> FlatShardSpec:
        """Extends ZeRO's partition of one model-parallel shard to a spec of the full tensor across all ranks."""
        count = self.dims.size(*MODEL_PARALLEL)
        match self.model_placement:
            case OnRanks(indices):
                return dataclasses.replace(zero, chunks=count, owner=indices[0])
            case Replicate():
                return dataclasses.replace(zero, replication=zero.replication * count)
            case Shard(dim, sections):
                rows = self.shape[:dim].numel() * sections
                return dataclasses.replace(zero, numel=self.shape.numel(), chunks=count, rows=rows)
        return zero

    @functools.cached_property
    def without_zero(self) -> FlatShardSpec:
        """The elements that each rank holds when ZeRO does not partition its model-parallel shard."""
        shape = self.shape if isinstance(self.model_placement, OnRanks) else self.local_shape
        return self.over_all_ranks(FlatShardSpec.copied(shape.numel(), self.zero_ranks, 0))

    @functools.cached_property
    def with_zero3(self) -> FlatShardSpec:
        return self.over_all_ranks(FlatShardSpec.even(self.local_shape.numel(), self.zero_ranks))

    def on_stage(self, stage: int) -> FlatShardSpec:
        """Returns the spec of this parameter when it is replicated on all ranks of pipeline stage `stage`."""
        return FlatShardSpec.copied(self.shape.numel(), self.zero_ranks, stage * self.zero_ranks)

    @property
    def zero_ranks(self) -> int:
        """The number of ranks among which ZeRO partitions this parameter's state."""
        return self.dims.size(*(SAME_STAGE if self.model_placement is None else SAME_SHARD))
