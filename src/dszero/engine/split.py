"""Slice arithmetic: which elements of a flattened tensor each rank holds."""

import functools
from dataclasses import dataclass


@dataclass(frozen=True)
class Split:
    """A tensor of `numel` elements lies at `offset` in a buffer that is dealt to the ranks in parts of `part`."""

    numel: int
    part: int
    offset: int = 0
    copies: int = 1
    """So many ranks in a row get the same part, as the replicas of a pipeline's stage do."""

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
        return self if self.copies == 1 else Split.even(self.numel, self.copies, self.offset // self.part * self.copies)

    def of(self, rank: int) -> slice:
        """The elements that `rank` holds. It may hold none."""
        start = rank // self.copies * self.part - self.offset
        return slice(min(max(start, 0), self.numel), min(max(start + self.part, 0), self.numel))

    def counted(self, rank: int) -> slice:
        """The elements for which `rank` answers in a sum or a checkpoint: those of which it has the first copy."""
        return slice(0, 0) if rank % self.copies else self.of(rank)

    def within_part(self, rank: int) -> slice:
        """Where those elements lie in the rank's own part of the buffer."""
        held = self.of(rank)
        start = min(max(self.offset - rank // self.copies * self.part, 0), self.part)
        return slice(start, start + held.stop - held.start)

    def owners(self) -> range:
        """The ranks that have the first copy of any element."""
        if self.numel == 0:
            return range(0)
        first, last = self.offset // self.part, (self.offset + self.numel - 1) // self.part
        return range(first * self.copies, (last + 1) * self.copies, self.copies)


@functools.lru_cache(maxsize=2**14)
def covers(held: Split, wanted: Split) -> bool:
    """Whether every rank finds its slice under `wanted` in its slice under `held`."""
    owners = wanted.owners()
    pairs = ((held.of(rank), wanted.of(rank)) for rank in range(owners.start, owners.stop))
    return all(has.start <= wants.start and wants.stop <= has.stop for has, wants in pairs)
