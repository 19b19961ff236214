"""Slice arithmetic: which elements of a flattened tensor each rank holds."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Split:
    """A tensor of `numel` elements lies at `offset` in a buffer that is dealt to the ranks in parts of `part`."""

    numel: int
    part: int
    offset: int = 0
    copies: int = 1
    """So many ranks in a row get the same part, as the replicas of a pipeline's stage do."""
    pieces: int = 1
    """The tensor is first cut into so many, for as many neighbouring ranks. All of the above then holds for each."""
    rows: int = 1
    """A piece has its share of each of so many rows. Elements are numbered piece by piece, not as in the tensor."""
    home: int | None = None
    """Instead, the tensor is all of this one piece, and none of the others, as an expert's weight is."""
    is_dealt: bool = False
    """Whether the ranks that would get the same part each have a share of it."""

    @classmethod
    def even(cls, numel: int, ranks: int, first: int = 0) -> "Split":
        """Over so many ranks, from `first` on."""
        part = max(-(-numel // ranks), 1)
        return cls(numel, part, first * part)

    @classmethod
    def copied(cls, numel: int, ranks: int, first: int) -> "Split":
        """Whole on each of so many ranks, from `first` on, which is a multiple of `ranks`."""
        return cls(numel, max(numel, 1), first // ranks * max(numel, 1), ranks)

    def without_copies(self) -> "Split":
        """The ranks that hold the same deal it out among themselves."""
        return self if self.copies == 1 else dataclasses.replace(self, is_dealt=True)

    @property
    def _piece_size(self) -> int:
        return self.numel // self.pieces if self.home is None else self.numel

    def in_piece(self, rank: int) -> slice:
        """The elements of its piece that `rank` holds. It may hold none."""
        if self.home not in (None, rank % self.pieces):
            return slice(0, 0)
        place, copy = divmod(rank // self.pieces, self.copies)
        size, start = self._piece_size, place * self.part - self.offset
        start, stop = min(max(start, 0), size), min(max(start + self.part, 0), size)
        if self.is_dealt:
            share = -(-(stop - start) // self.copies)
            start, stop = min(start + copy * share, stop), min(start + (copy + 1) * share, stop)
        return slice(start, stop)

    def of(self, rank: int) -> slice:
        """The elements of the tensor that `rank` holds."""
        own, start = self.in_piece(rank), rank % self.pieces * self._piece_size if self.home is None else 0
        return slice(start + own.start, start + own.stop)

    def is_copy(self, rank: int) -> bool:
        """Whether an earlier rank holds the same, and answers for it in a sum or a checkpoint."""
        return not self.is_dealt and rank // self.pieces % self.copies > 0

    def counted(self, rank: int) -> slice:
        return slice(0, 0) if self.is_copy(rank) else self.of(rank)

    def within_part(self, rank: int) -> slice:
        """Where its elements lie in the rank's own part of the buffer."""
        held = self.of(rank)
        start = min(max(self.offset - rank // self.pieces // self.copies * self.part, 0), self.part)
        return slice(start, start + held.stop - held.start)

    def holders(self) -> range:
        """The ranks whose part reaches the tensor."""
        if self.numel == 0:
            return range(0)
        first, last = self.offset // self.part, (self.offset + self._piece_size - 1) // self.part
        every = range(first * self.copies * self.pieces, (last + 1) * self.copies * self.pieces)
        return every if self.home is None else every[self.home :: self.pieces]

    def owners(self) -> Sequence[int]:
        """The ranks that have the first copy of any element."""
        if self.copies == 1:
            return self.holders()
        return [rank for rank in self.holders() if (own := self.counted(rank)).stop > own.start]


@functools.lru_cache(maxsize=2**14)
def covers(held: Split, wanted: Split) -> bool:
    """Whether every rank finds its slice under `wanted` in its slice under `held`."""
    if (held.rows, held.pieces) != (wanted.rows, wanted.pieces) and max(held.rows, wanted.rows) > 1:
        return False
    pairs = ((held.of(rank), wanted.of(rank)) for rank in wanted.holders())
    return all(wants.start == wants.stop or has.start <= wants.start <= wants.stop <= has.stop for has, wants in pairs)
