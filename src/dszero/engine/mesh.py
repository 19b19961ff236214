"""Which ranks share a batch, and which share a state."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch.distributed as dist

from dszero.engine import ranks
from dszero_configs.schema import ParallelConfig


@dataclass(frozen=True)
class Mesh:
    """The ranks as stages by replicas by parts of a replica. As in DeepSpeed, those that exchange most are neighbours.

    A replica's ranks share a batch, and each has a part of its sequences or a piece of its layers. With experts,
    each rank is a replica, and so many neighbours each have a piece of the layers of experts.
    """

    stages: int
    size: int
    rank: int
    sequence: int = 1
    tensor: int = 1
    expert: int = 1

    @classmethod
    def of(cls, parallel: ParallelConfig, size: int, rank: int = 0, stages: int = 1) -> "Mesh":
        return cls(stages, size, rank, parallel.sequence, parallel.tensor, parallel.expert)

    @property
    def parts(self) -> int:
        return self.sequence * self.tensor

    @property
    def pieces(self) -> int:
        return self.tensor * self.expert

    @property
    def piece(self) -> int:
        return self.rank % self.pieces

    @property
    def sharers_of_a_piece(self) -> int:
        """How many ranks have the same piece of a weight, and shard its state among them."""
        return self.ranks_a_stage // self.pieces

    @property
    def ranks_a_stage(self) -> int:
        return self.size // self.stages

    @property
    def replicas(self) -> int:
        return self.ranks_a_stage // self.parts

    @property
    def stage(self) -> int:
        return self.rank // self.ranks_a_stage

    @property
    def replica(self) -> int:
        return self.rank % self.ranks_a_stage // self.parts

    @property
    def shares_batches(self) -> bool:
        return self.stages * self.parts > 1

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    def problems(self) -> Iterator[str]:
        axes = {"pipeline.stages": self.stages, "parallel.sequence": self.sequence, "parallel.tensor": self.tensor}
        for setting, count in (axes | {"parallel.expert": self.expert}).items():
            if self.size % count:
                fewer = max(each for each in range(1, count) if self.size % each == 0)
                yield (
                    f"{setting}={count} does not divide the job's {self.size} rank{'s' * (self.size > 1)}. "
                    f"Use {-(-self.size // count) * count} ranks, or {setting}={fewer}."
                )

    def nearest_size(self, size: int, fits: Callable[[int], bool]) -> int:
        """For an axis, one that `fits` the model and divides the ranks. It is 1 only if there is no other."""
        sizes = [each for each in range(2, self.size + 1) if self.size % each == 0 and fits(each)]
        return min(sizes, key=lambda each: abs(each - size), default=1)

    def __str__(self) -> str:
        axes = {"stages": self.stages, "parts of each sequence": self.sequence, "pieces of each layer": self.tensor}
        parts = [f"{count} {name}" for name, count in axes.items() if count > 1]
        grid = " by ".join([f"{self.replicas} replica{'s' * (self.replicas > 1)}", *parts])
        return grid + f", of which each {self.expert} divide the experts" * (self.expert > 1)

    def rank_of(self, stage: int) -> int:
        """The rank that runs `stage` of this rank's pipeline."""
        return stage * self.ranks_a_stage + self.rank % self.ranks_a_stage

    def across_replicas(self) -> dist.ProcessGroup:
        """The ranks that do this one's work on other batches. Here and below, every rank must make the first call."""
        return ranks.own_group(self.ranks_a_stage, self.parts)

    def within_stage(self) -> dist.ProcessGroup:
        return ranks.own_group(self.ranks_a_stage)

    def within_replica(self, on_host: bool = False) -> dist.ProcessGroup:
        return ranks.own_group(self.parts, 1, on_host)

    def across_pieces(self) -> dist.ProcessGroup:
        return ranks.own_group(self.pieces)

    def with_same_piece(self) -> dist.ProcessGroup:
        return ranks.own_group(self.ranks_a_stage, self.pieces)

    def across_stages(self, on_host: bool = False) -> dist.ProcessGroup:
        """The ranks of this pipeline."""
        return ranks.own_group(self.size, self.ranks_a_stage, on_host)

    def across_some(self, stages: Sequence[int]) -> dist.ProcessGroup:
        width = self.ranks_a_stage
        return [ranks.group_of(stage * width + place for stage in stages) for place in range(width)][self.rank % width]
