"""How tensor or expert parallelism divides one parameter."""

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
        if self.home not in (None, self.mesh.piece):
            return torch.Size([0])
        return torch.Size(n // self.mesh.pieces if axis == self.dimension else n for axis, n in enumerate(self.shape))


def cut_of(param: Tensor) -> Cut | None:
    return vars(param).get("ds_cut")


def spread(param: Tensor, split: Split) -> Split:
    """The split over all ranks, given the engine's split of this rank's piece over those that have it."""
    cut = cut_of(param)
    if cut is None:
        return split
    if cut.home is not None:
        return dataclasses.replace(split, pieces=cut.mesh.pieces, home=cut.home)
    if cut.dimension is None:
        return dataclasses.replace(split, copies=split.copies * cut.mesh.pieces)
    rows = cut.shape[: cut.dimension].numel() * cut.sections
    return dataclasses.replace(split, numel=cut.shape.numel(), pieces=cut.mesh.pieces, rows=rows)


def split_of_piece(param: Tensor) -> Split:
    """Every rank has all of its piece."""
    cut = vars(param)["ds_cut"]
    shape = cut.piece_shape if cut.home is None else cut.shape
    return spread(param, Split.copied(shape.numel(), cut.mesh.sharers_of_a_piece, 0))
