"""Which ranks form a pipeline, and which hold the same stage of different pipelines."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch.distributed as dist

from dszero.engine import ranks


@dataclass(frozen=True)
class Mesh:
    """As in DeepSpeed, a stage's ranks are neighbours: they exchange the most, so they should share a node."""

    stages: int
    size: int
    rank: int

    @property
    def replicas(self) -> int:
        return self.size // self.stages

    @property
    def stage(self) -> int:
        return self.rank // self.replicas

    @property
    def replica(self) -> int:
        return self.rank % self.replicas

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    def rank_of(self, stage: int) -> int:
        """The rank that runs `stage` of this rank's pipeline."""
        return stage * self.replicas + self.replica

    def across_replicas(self) -> dist.ProcessGroup:
        """The ranks that run this stage. Here and below, every rank must make the first call."""
        each = [range(stage * self.replicas, (stage + 1) * self.replicas) for stage in range(self.stages)]
        return [ranks.group_of(members) for members in each][self.stage]

    def across_stages(self, stages: Iterable[int] | None = None, on_host: bool = False) -> dist.ProcessGroup:
        """The ranks of this pipeline, or of some of its stages."""
        chosen = list(range(self.stages) if stages is None else stages)
        each = [[stage * self.replicas + replica for stage in chosen] for replica in range(self.replicas)]
        return [ranks.group_of(members, on_host) for members in each][self.replica]
