"""Slice arithmetic: which elements of a flattened tensor each rank holds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Split:
    """A tensor of `numel` elements lies at `offset` in a buffer that is dealt to the ranks in parts of `part`."""

    numel: int
    part: int
    offset: int = 0

    @classmethod
    def even(cls, numel: int, ranks: int) -> "Split":
        return cls(numel, max(-(-numel // ranks), 1))

    def of(self, rank: int) -> slice:
        """The elements that `rank` holds. It may hold none."""
        start = rank * self.part - self.offset
        return slice(min(max(start, 0), self.numel), min(max(start + self.part, 0), self.numel))

    def within_part(self, rank: int) -> slice:
        """Where those elements lie in the rank's own part of the buffer."""
        held = self.of(rank)
        start = min(max(self.offset - rank * self.part, 0), self.part)
        return slice(start, start + held.stop - held.start)

    def owners(self) -> range:
        if self.numel == 0:
            return range(0)
        return range(self.offset // self.part, (self.offset + self.numel - 1) // self.part + 1)
