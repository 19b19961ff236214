"""Slice arithmetic: which elements of a flattened tensor each rank holds."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class FlatShardSpec:
    """Locates a tensor of `numel` elements at `offset` in a flat buffer with `partition_size` elements per rank."""

    numel: int
    partition_size: int
    offset: int = 0
    replication: int = 1
    """Number of consecutive ranks that hold the same shard, such as the data-parallel ranks of a pipeline stage."""
    chunks: int = 1
    """Number of model-parallel chunks, held by consecutive ranks. The buffer layout above applies to each chunk."""
    rows: int = 1
    """Number of rows, of which each chunk has a slice. Elements are numbered chunk by chunk, not in row-major order."""
    owner: int | None = None
    """If set, the one chunk that holds the entire tensor, as for an expert's weight. The other chunks are empty."""
    is_deduplicated: bool = False
    """Whether ranks that would hold the same shard split it among themselves instead."""
    replicated_axes: tuple[tuple[int, int], ...] = ()
    """The stride and size of each mesh axis along which the layout repeats, outermost first, as across the groups of
    hybrid sharding. The fields above describe the mesh without those axes."""

    @classmethod
    def even(cls, numel: int, ranks: int, first: int = 0) -> "FlatShardSpec":
        """Returns a spec that shards the tensor evenly over `ranks` ranks, starting at rank `first`."""
        part = max(-(-numel // ranks), 1)
        return cls(numel, part, first * part)

    @classmethod
    def copied(cls, numel: int, ranks: int, first: int) -> "FlatShardSpec":
        """Returns a spec that replicates the tensor on `ranks` ranks, starting at `first`, a multiple of `ranks`."""
        return cls(numel, max(numel, 1), first // ranks * max(numel, 1), ranks)

    @classmethod
    def on_rank(cls, numel: int, rank: int) -> "FlatShardSpec":
        """Returns a spec in which `rank` alone holds the tensor."""
        return cls.copied(numel, 1, rank)

    def deduplicated(self) -> "FlatShardSpec":
        """Returns a spec in which ranks that hold the same shard split it among themselves."""
        return self if self._copies == 1 else dataclasses.replace(self, is_deduplicated=True)

    @property
    def _copies(self) -> int:
        return self.replication * math.prod(size for _, size in self.replicated_axes)

    def _locate(self, rank: int) -> tuple[int, int, int]:
        """Returns the partition of the buffer that `rank` holds, its chunk, and which copy of those it has."""
        replica = 0
        for stride, size in self.replicated_axes:
            outer, index = divmod(rank // stride, size)
            rank = outer * stride + rank % stride
            replica = replica * size + index
        place, copy = divmod(rank // self.chunks, self.replication)
        return place, rank % self.chunks, replica * self.replication + copy

    def chunk_of(self, rank: int) -> int:
        return self._locate(rank)[1]

    @property
    def _chunk_size(self) -> int:
        return self.numel // self.chunks if self.owner is None else self.numel

    def in_chunk(self, rank: int) -> slice:
        """Returns the elements that `rank` holds, as a slice of its chunk. The slice may be empty."""
        place, chunk, copy = self._locate(rank)
        if self.owner not in (None, chunk):
            return slice(0, 0)
        size = self._chunk_size
        start = place * self.partition_size - self.offset
        start, stop = min(max(start, 0), size), min(max(start + self.partition_size, 0), size)
        if self.is_deduplicated:
            share = -(-(stop - start) // self._copies)
            start, stop = min(start + copy * share, stop), min(start + (copy + 1) * share, stop)
        return slice(start, stop)

    def of(self, rank: int) -> slice:
        """Returns the elements that `rank` holds, as a slice of the flattened tensor."""
        own = self.in_chunk(rank)
        start = self.chunk_of(rank) * self._chunk_size if self.owner is None else 0
        return slice(start + own.start, start + own.stop)

    def is_duplicate(self, rank: int) -> bool:
        """Whether a lower rank holds the same shard, so that sums and checkpoints skip `rank`."""
        return not self.is_deduplicated and self._locate(rank)[2] > 0

    def counted(self, rank: int) -> slice:
        return slice(0, 0) if self.is_duplicate(rank) else self.of(rank)

    def in_partition(self, rank: int) -> slice:
        """Returns the position of the shard of `rank` within that rank's partition of the buffer."""
        held = self.of(rank)
        start = min(max(self.offset - self._locate(rank)[0] * self.partition_size, 0), self.partition_size)
        return slice(start, start + held.stop - held.start)

    def holders(self) -> Sequence[int]:
        """Returns the ranks whose partition overlaps the tensor."""
        if self.numel == 0:
            return range(0)
        first = self.offset // self.partition_size
        last = (self.offset + self._chunk_size - 1) // self.partition_size
        every = range(first * self.replication * self.chunks, (last + 1) * self.replication * self.chunks)
        found: Sequence[int] = every if self.owner is None else every[self.owner :: self.chunks]
        for stride, size in reversed(self.replicated_axes):
            found = sorted((r // stride * size + index) * stride + r % stride for r in found for index in range(size))
        return found

    def owners(self) -> Sequence[int]:
        """Returns the ranks that hold the first copy of at least one element."""
        if self._copies == 1:
            return self.holders()
        return [rank for rank in self.holders() if (own := self.counted(rank)).stop > own.start]

    def owners_near(self, rank: int) -> Sequence[int]:
        """Returns the ranks that have the tensor between them, taking the same copy as `rank` has."""
        if self._copies == 1 or self.is_deduplicated:
            return self.owners()
        return [holder for holder in self.holders() if self.is_same_copy(holder, rank)]

    def is_same_copy(self, rank: int, other: int) -> bool:
        return self.is_deduplicated or self._locate(rank)[2] == self._locate(other)[2]


@functools.lru_cache(maxsize=2**14)
def covers(held: FlatShardSpec, wanted: FlatShardSpec) -> bool:
    """Whether each rank's shard under `held` contains its shard under `wanted`."""
    if (held.rows, held.chunks) != (wanted.rows, wanted.chunks) and max(held.rows, wanted.rows) > 1:
        return False
    pairs = ((held.of(rank), wanted.of(rank)) for rank in wanted.holders())
    return all(wants.start == wants.stop or has.start <= wants.start <= wants.stop <= has.stop for has, wants in pairs)
