"""Slice arithmetic: which elements of a flattened tensor each rank holds."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class FlatShardSpec:
    """A tensor of `numel` elements lies at `offset` in a buffer that is dealt to the ranks in parts of `part`."""

    numel: int
    partition_size: int
    offset: int = 0
    replication: int = 1
    """So many ranks in a row get the same part, as the replicas of a pipeline's stage do."""
    chunks: int = 1
    """The tensor is first cut into so many, for as many neighbouring ranks. All of the above then holds for each."""
    rows: int = 1
    """A piece has its share of each of so many rows. Elements are numbered piece by piece, not as in the tensor."""
    owner: int | None = None
    """Instead, the tensor is all of this one piece, and none of the others, as an expert's weight is."""
    is_deduplicated: bool = False
    """Whether the ranks that would get the same part each have a share of it."""

    @classmethod
    def even(cls, numel: int, ranks: int, first: int = 0) -> "FlatShardSpec":
        """Over so many ranks, from `first` on."""
        part = max(-(-numel // ranks), 1)
        return cls(numel, part, first * part)

    @classmethod
    def copied(cls, numel: int, ranks: int, first: int) -> "FlatShardSpec":
        """Whole on each of so many ranks, from `first` on, which is a multiple of `ranks`."""
        return cls(numel, max(numel, 1), first // ranks * max(numel, 1), ranks)

    def deduplicated(self) -> "FlatShardSpec":
        """The ranks that hold the same deal it out among themselves."""
        return self if self.replication == 1 else dataclasses.replace(self, is_deduplicated=True)

    @property
    def _chunk_size(self) -> int:
        return self.numel // self.chunks if self.owner is None else self.numel

    def in_chunk(self, rank: int) -> slice:
        """The elements of its piece that `rank` holds. It may hold none."""
        if self.owner not in (None, rank % self.chunks):
            return slice(0, 0)
        place, copy = divmod(rank // self.chunks, self.replication)
        size = self._chunk_size
        start = place * self.partition_size - self.offset
        start, stop = min(max(start, 0), size), min(max(start + self.partition_size, 0), size)
        if self.is_deduplicated:
            share = -(-(stop - start) // self.replication)
            start, stop = min(start + copy * share, stop), min(start + (copy + 1) * share, stop)
        return slice(start, stop)

    def of(self, rank: int) -> slice:
        """The elements of the tensor that `rank` holds."""
        own = self.in_chunk(rank)
        start = rank % self.chunks * self._chunk_size if self.owner is None else 0
        return slice(start + own.start, start + own.stop)

    def is_duplicate(self, rank: int) -> bool:
        """Whether an earlier rank holds the same, and answers for it in a sum or a checkpoint."""
        return not self.is_deduplicated and rank // self.chunks % self.replication > 0

    def counted(self, rank: int) -> slice:
        return slice(0, 0) if self.is_duplicate(rank) else self.of(rank)

    def in_partition(self, rank: int) -> slice:
        """Where its elements lie in the rank's own part of the buffer."""
        held = self.of(rank)
        start = min(
            max(self.offset - rank // self.chunks // self.replication * self.partition_size, 0), self.partition_size
        )
        return slice(start, start + held.stop - held.start)

    def holders(self) -> range:
        """The ranks whose part reaches the tensor."""
        if self.numel == 0:
            return range(0)
        first = self.offset // self.partition_size
        last = (self.offset + self._chunk_size - 1) // self.partition_size
        every = range(first * self.replication * self.chunks, (last + 1) * self.replication * self.chunks)
        return every if self.owner is None else every[self.owner :: self.chunks]

    def owners(self) -> Sequence[int]:
        """The ranks that have the first copy of any element."""
        if self.replication == 1:
            return self.holders()
        return [rank for rank in self.holders() if (own := self.counted(rank)).stop > own.start]


@functools.lru_cache(maxsize=2**14)
def covers(held: FlatShardSpec, wanted: FlatShardSpec) -> bool:
    """Whether every rank finds its slice under `wanted` in its slice under `held`."""
    if (held.rows, held.chunks) != (wanted.rows, wanted.chunks) and max(held.rows, wanted.rows) > 1:
        return False
    pairs = ((held.of(rank), wanted.of(rank)) for rank in wanted.holders())
    return all(wants.start == wants.stop or has.start <= wants.start <= wants.stop <= has.stop for has, wants in pairs)
