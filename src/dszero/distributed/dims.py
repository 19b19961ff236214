"""The parallel axes of a job, and their process groups."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from dszero.distributed import ranks
from dszero.errors import ConfigError, raise_problems
from dszero.utils.versions import HAS_RECENT_TORCH
from dszero_configs.schema import ParallelConfig

AXES = ("pp", "dp_replicate", "dp_shard", "sp", "ep", "tp")
"""The axes, outermost first. Those that communicate most come last, so that their ranks share a node."""

DATA_PARALLEL = ("dp_replicate", "dp_shard", "ep")
"""Ranks along these axes get different batches."""
SAME_BATCH = ("sp", "tp")
"""Ranks along these axes run the same layers on the same batch."""
MODEL_PARALLEL = ("ep", "tp")
"""Ranks along these axes hold different shards of one layer."""
SAME_STAGE = AXES[1:]
ZERO = ("dp_shard", "sp", "ep")
"""ZeRO partitions the state along these axes."""
ZERO_OF_EXPERTS = ("dp_shard", "sp")

_SETTINGS = {"pp": "pipeline.stages", "ep": "parallel.expert", "sp": "parallel.sequence", "tp": "parallel.tensor"}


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
    def of(
        cls, parallel: ParallelConfig, world_size: int, rank: int = 0, stages: int = 1, node_size: int | None = None
    ) -> "ParallelDims":
        """Raises if the settings do not form a mesh of `world_size` ranks. `node_size` is the ranks on each node."""
        dims = cls(
            world_size=world_size, rank=rank, pp=stages, ep=parallel.expert, sp=parallel.sequence, tp=parallel.tensor
        )
        raise_problems(dims.problems())
        if parallel.shard is None:
            return dims
        size = dims._within_a_node(node_size) if isinstance(parallel.shard, str) else parallel.shard
        if dims.dp % size or size % dims.ep:
            fitting = [each for each in range(dims.ep, dims.dp + 1, dims.ep) if dims.dp % each == 0]
            setting = f"parallel.shard={parallel.shard!r}" + f", which is {size}," * (size != parallel.shard)
            experts = f", and be a multiple of parallel.expert={dims.ep}" * (dims.ep > 1)
            raise ConfigError(
                f"{setting} must divide the {dims.dp} data-parallel rank{'s' * (dims.dp > 1)}{experts}. "
                f"Set it to {min(fitting, key=lambda each: abs(each - size))}."
            )
        return dataclasses.replace(dims, dp_replicate=dims.dp // size)

    def _within_a_node(self, node_size: int | None) -> int:
        """Returns the number of data-parallel ranks that a pipeline stage has on one node."""
        if node_size is None:
            raise ConfigError("parallel.shard='node' has no meaning without a job. Set it to the number of ranks.")
        stage = self.size(*SAME_STAGE)
        size = min(node_size, stage)
        if max(node_size, stage) % size or size % self.size(*SAME_BATCH, "ep"):
            raise ConfigError(
                f"parallel.shard='node': nodes of {node_size} rank{'s' * (node_size > 1)} do not hold whole groups of "
                f"a mesh of {self}. Set it to a number, or choose sizes that divide a node."
            )
        return size // self.size(*SAME_BATCH)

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

    @property
    def is_only_data_parallel(self) -> bool:
        return self.size("dp_replicate", "dp_shard") == self.world_size

    def stride(self, axis: str) -> int:
        """Returns the distance between the global ranks of two neighbours along `axis`."""
        return self.size(*AXES[AXES.index(axis) + 1 :])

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
        sizes = {setting: self.size(axis) for axis, setting in _SETTINGS.items() if self.size(axis) > 1}
        count = math.prod(sizes.values())
        if self.world_size % count:
            product = " x ".join(f"{setting}={size}" for setting, size in sizes.items())
            fewer = max(each for each in range(1, count) if self.world_size % each == 0)
            is_alone = len(sizes) == 1
            yield (
                f"{product if is_alone else f'{product} = {count}, which'} does not divide the job's {self.world_size} "
                f"rank{'s' * (self.world_size > 1)}. Use {-(-self.world_size // count) * count} ranks, or "
                + (f"{next(iter(sizes))}={fewer}." if is_alone else f"sizes whose product is {fewer}.")
            )

    def nearest_size(self, size: int, fits: Callable[[int], bool]) -> int:
        """Returns the size nearest to `size` that satisfies `fits` and divides the world size, or 1 if none does."""
        sizes = [each for each in range(2, self.world_size + 1) if self.world_size % each == 0 and fits(each)]
        return min(sizes, key=lambda each: abs(each - size), default=1)

    def __str__(self) -> str:
        axes = {"pipeline stages": self.pp, "sequence-parallel": self.sp, "tensor-parallel": self.tp}
        grid = " x ".join([f"{self.dp} data-parallel", *(f"{size} {name}" for name, size in axes.items() if size > 1)])
        grid += f", in expert-parallel groups of {self.ep}" * (self.ep > 1)
        return grid + f", with the state replicated in {self.dp_replicate} groups" * (self.dp_replicate > 1)


def forget_groups() -> None:
    """Drops cached groups after `destroy_process_group`. Any reference keeps a group's sockets and threads alive."""
    _group.cache_clear()
    ranks.forget_groups()


@functools.cache
def _index(dims: ParallelDims, axes: tuple[str, ...]) -> int:
    index = 0
    for axis in axes:
        index = index * dims.size(axis) + dims.rank // dims.stride(axis) % dims.size(axis)
    return index


@functools.cache
def _group(_: dist.ProcessGroup, dims: ParallelDims, axes: tuple[str, ...], on_host: bool) -> dist.ProcessGroup:
    groups = {members: ranks.group_of(members, on_host) for members in dims.ranks_along(*axes)}
    return next(group for members, group in groups.items() if dims.rank in members)
