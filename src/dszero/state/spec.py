"""How tensor or expert parallelism divides one parameter."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from dszero.distributed.dims import MODEL_PARALLEL, SAME_SHARD, ParallelDims
from dszero.state.flat_shard import FlatShardSpec


@dataclass(frozen=True)
class Cut:
    dims: ParallelDims
    shape: torch.Size
    dimension: int | None = None
    """None where each rank has a copy, unless there is a `home`."""
    sections: int = 1
    """The dimension has so many, such as queries, keys and values, and a piece has its share of each."""

    home: int | None = None
    """The one piece that has all of the parameter. The others are empty."""

    @property
    def divides(self) -> bool:
        return self.dimension is not None or self.home is not None

    @property
    def piece_shape(self) -> torch.Size:
        """Of this rank's piece."""
        if self.home not in (None, self.dims.index(*MODEL_PARALLEL)):
            return torch.Size([0])
        return torch.Size(
            n // self.dims.size(*MODEL_PARALLEL) if axis == self.dimension else n for axis, n in enumerate(self.shape)
        )


def cut_of(param: Tensor) -> Cut | None:
    return vars(param).get("ds_cut")


def spread(param: Tensor, split: FlatShardSpec) -> FlatShardSpec:
    """The split over all ranks, given the engine's split of this rank's piece over those that have it."""
    cut = cut_of(param)
    if cut is None:
        return split
    if cut.home is not None:
        return dataclasses.replace(split, chunks=cut.dims.size(*MODEL_PARALLEL), owner=cut.home)
    if cut.dimension is None:
        return dataclasses.replace(split, replication=split.replication * cut.dims.size(*MODEL_PARALLEL))
    rows = cut.shape[: cut.dimension].numel() * cut.sections
    return dataclasses.replace(split, numel=cut.shape.numel(), chunks=cut.dims.size(*MODEL_PARALLEL), rows=rows)


def split_of_piece(param: Tensor) -> FlatShardSpec:
    """Every rank has all of its piece."""
    cut = vars(param)["ds_cut"]
    shape = cut.piece_shape if cut.home is None else cut.shape
    return spread(param, FlatShardSpec.copied(shape.numel(), cut.dims.size(*SAME_SHARD), 0))
