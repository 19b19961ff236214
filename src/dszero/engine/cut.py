"""How tensor parallelism divides one parameter."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from dszero.engine.mesh import Mesh
from dszero.engine.split import Split


@dataclass(frozen=True)
class Cut:
    mesh: Mesh
    shape: torch.Size
    dimension: int | None = None
    """None where each rank of a replica has a copy."""
    sections: int = 1
    """The dimension has so many, such as queries, keys and values, and a piece has its share of each."""

    @property
    def piece_shape(self) -> torch.Size:
        return torch.Size(n // self.mesh.tensor if axis == self.dimension else n for axis, n in enumerate(self.shape))


def cut_of(param: Tensor) -> Cut | None:
    return vars(param).get("ds_cut")


def spread(param: Tensor, split: Split) -> Split:
    """The split over all ranks, given the engine's split of this rank's piece over the replicas."""
    cut = cut_of(param)
    if cut is None:
        return split
    if cut.dimension is None:
        return dataclasses.replace(split, copies=split.copies * cut.mesh.tensor)
    rows = cut.shape[: cut.dimension].numel() * cut.sections
    return dataclasses.replace(split, numel=cut.shape.numel(), pieces=cut.mesh.tensor, rows=rows)


def split_of_piece(param: Tensor) -> Split:
    """Every replica has all of its piece."""
    cut = vars(param)["ds_cut"]
    return spread(param, Split.copied(cut.piece_shape.numel(), cut.mesh.replicas, 0))
