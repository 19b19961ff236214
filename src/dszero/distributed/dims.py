"""The parallel axes of a job, and their process groups."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from dszero.distributed import ranks
from dszero.utils.versions import HAS_RECENT_TORCH
from dszero_configs.schema import ParallelConfig

AXES = ("pp", "dp_replicate", "dp_shard", "ep", "sp", "tp")
"""The axes, outermost first. Those that communicate most come last, so that their ranks share a node."""

DATA_PARALLEL = ("dp_replicate", "dp_shard", "ep")
"""Ranks along these axes get different batches."""
SAME_BATCH = ("sp", "tp")
"""Ranks along these axes run the same layers on the same batch."""
MODEL_PARALLEL = ("ep", "tp")
"""Ranks along these axes hold different shards of one layer."""
SAME_STAGE = AXES[1:]
SAME_SHARD = tuple(axis for axis in SAME_STAGE if axis not in MODEL_PARALLEL)
"""Ranks along these axes hold the same model-parallel shard, which ZeRO partitions among them."""

_SETTINGS = {"pp": "pipeline.stages", "sp": "parallel.sequence", "tp": "parallel.tensor", "ep": "parallel.expert"}


@dataclass(frozen=True, kw_only=True)
class ParallelDims:
    """The size of each axis, and this rank's position. `dp_shard` takes the ranks that the other axes leave."""

    world_size: int
    rank: int = 0
    pp: int = 1
    dp_replicate: int = 1
    ep: int = 1
    sp: int = 1
    tp: int = 1

    @classmethod
    def of(cls, parallel: ParallelConfig, world_size: int, rank: int = 0, stages: int = 1) -> "ParallelDims":
        return cls(
            world_size=world_size, rank=rank, pp=stages, ep=parallel.expert, sp=parallel.sequence, tp=parallel.tensor
        )

    @functools.cached_property
    def dp_shard(self) -> int:
        return self.world_size // self.size(*(axis for axis in AXES if axis != "dp_shard"))

    def size(self, *axes: str) -> int:
        """Returns the number of ranks in a group that spans `axes`."""
        return math.prod(getattr(self, axis) for axis in axes)

    def index(self, *axes: str) -> int:
        """Returns this rank's index in its group along `axes`."""
        return _index(self, axes)

    @property
    def dp(self) -> int:
        return self.size(*DATA_PARALLEL)

    @property
    def dp_rank(self) -> int:
        return self.index(*DATA_PARALLEL)

    @property
    def pp_rank(self) -> int:
        return self.index("pp")

    @property
    def is_last_stage(self) -> bool:
        return self.pp_rank == self.pp - 1

    @property
    def shares_batches(self) -> bool:
        return self.dp < self.world_size

    def rank_of_stage(self, stage: int) -> int:
        """Returns the global rank that runs `stage` of this rank's pipeline."""
        return self.rank + (stage - self.pp_rank) * self.size(*SAME_STAGE)

    @property
    def mesh(self) -> DeviceMesh:
        """The mesh of global ranks. It has no process groups, as they would lack the job's timeout: use `group`."""
        rank: dict[str, Any] = {"_rank": self.rank} if HAS_RECENT_TORCH else {}  # An older one asks the world group.
        return DeviceMesh("cpu", self._grid, mesh_dim_names=AXES, _init_backend=False, **rank)

    @property
    def _grid(self) -> torch.Tensor:
        return torch.arange(self.world_size, device="cpu").view([getattr(self, axis) for axis in AXES])

    def ranks_along(self, *axes: str) -> tuple[tuple[int, ...], ...]:
        """Returns the global ranks of every group along `axes`."""
        order = [AXES.index(axis) for axis in (*(axis for axis in AXES if axis not in axes), *axes)]
        return tuple(map(tuple, self._grid.permute(order).reshape(-1, self.size(*axes)).tolist()))

    def group(self, *axes: str, on_host: bool = False) -> dist.ProcessGroup:
        """Returns this rank's process group along `axes`, on gloo if `on_host`. Every rank must make the first call."""
        return _group(dist.group.WORLD, self, axes, on_host)

    def group_of_stages(self, stages: Sequence[int]) -> dist.ProcessGroup:
        """Returns the process group of `stages` in this rank's pipeline. Every rank must make the first call."""
        groups = [ranks.group_of(pipeline[stage] for stage in stages) for pipeline in self.ranks_along("pp")]
        return groups[self.index(*SAME_STAGE)]

    def problems(self) -> Iterator[str]:
        for axis, setting in _SETTINGS.items():
            count = self.size(axis)
            if self.world_size % count:
                fewer = max(each for each in range(1, count) if self.world_size % each == 0)
                yield (
                    f"{setting}={count} does not divide the job's {self.world_size} rank{'s' * (self.world_size > 1)}. "
                    f"Use {-(-self.world_size // count) * count} ranks, or {setting}={fewer}."
                )

    def nearest_size(self, size: int, fits: Callable[[int], bool]) -> int:
        """Returns the size nearest to `size` that satisfies `fits` and divides the world size, or 1 if none does."""
        sizes = [each for each in range(2, self.world_size + 1) if self.world_size % each == 0 and fits(each)]
        return min(sizes, key=lambda each: abs(each - size), default=1)

    def __str__(self) -> str:
        axes = {"pipeline stages": self.pp, "sequence-parallel": self.sp, "tensor-parallel": self.tp}
        grid = " x ".join([f"{self.dp} data-parallel", *(f"{size} {name}" for name, size in axes.items() if size > 1)])
        return grid + f", in expert-parallel groups of {self.ep}" * (self.ep > 1)


def forget_groups() -> None:
    """Drops cached groups after `destroy_process_group`. Any reference keeps a group's sockets and threads alive."""
    _group.cache_clear()
    ranks.forget_groups()


@functools.cache
def _index(dims: ParallelDims, axes: tuple[str, ...]) -> int:
    index = 0
    for axis in axes:
        stride = dims.size(*AXES[AXES.index(axis) + 1 :])
        index = index * dims.size(axis) + dims.rank // stride % dims.size(axis)
    return index


@functools.cache
def _group(_: dist.ProcessGroup, dims: ParallelDims, axes: tuple[str, ...], on_host: bool) -> dist.ProcessGroup:
    groups = {members: ranks.group_of(members, on_host) for members in dims.ranks_along(*axes)}
    return next(group for members, group in groups.items() if dims.rank in members)
