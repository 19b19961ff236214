"""Finds the meshes that a module can take, and profiles it on each."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from dszero.config.choices import divisors
from dszero.config.profile import Machine, Profile
from dszero.distributed.dims import ParallelDims
from dszero.errors import ConfigError
from dszero.parallel.expert.plan import ExpertPlan
from dszero.parallel.sequence.decoder import sequence_problems
from dszero.parallel.tensor.plan import TensorPlan
from dszero.utils.batches import leaves_of
from dszero_configs.schema import ParallelConfig


class Meshes:
    """Sizes that the user has set stay. It traces the smallest and the largest size of an axis, and interpolates."""

    def __init__(
        self,
        module: nn.Module,
        batch: Any,
        machine: Machine,
        given: Profile,
        trace: Callable[[ParallelDims], Profile],
        splits_sequences: bool = True,
    ) -> None:
        self._module = module
        self._machine = machine
        self._given = given
        self._trace = trace
        lengths = [each.shape[1] for each in leaves_of(batch) if isinstance(each, Tensor) and each.ndim > 1]
        self._lengths = lengths if splits_sequences else []
        self._profiles = {(given.parallel.tensor, given.parallel.expert, False): given}

    def __iter__(self) -> Iterator[ParallelConfig]:
        given = self._given.parallel
        for tensor in self._tensor_sizes:
            for sequence in [given.sequence] if given.sequence > 1 else divisors(self._machine.devices // tensor):
                if sequence == 1 or self._can_split(tensor, sequence):
                    for expert in self._expert_sizes:
                        if self._machine.devices % (tensor * sequence * expert) == 0:
                            mesh = ParallelConfig(tensor=tensor, expert=expert, sequence=sequence)
                            # On shards, a step may do what cannot be traced.
                            if self.profile(mesh, False).activations.keys() == self._given.activations.keys():
                                yield mesh

    def _dims(self, **sizes: int) -> ParallelDims:
        return ParallelDims(world_size=self._machine.devices, **sizes)

    def _can_split(self, tensor: int, sequence: int) -> bool:
        is_even = self._is_open and self._lengths and all(length % sequence == 0 for length in self._lengths)
        is_wanted = is_even or sequence == self._given.parallel.sequence
        return is_wanted and not any(sequence_problems(self._module, self._dims(tp=tensor, sp=sequence)))

    @property
    def _is_open(self) -> bool:
        """Whether other meshes can be compared. Without the activations, their traffic is not known."""
        return bool(self._given.activations) and not self._given.is_replicated

    @functools.cached_property
    def _tensor_sizes(self) -> list[int]:
        return self._sizes(self._given.parallel.tensor, self._machine.node_size, TensorPlan.of, "tp")

    @functools.cached_property
    def _expert_sizes(self) -> list[int]:
        return self._sizes(self._given.parallel.expert, self._machine.devices, ExpertPlan.of, "ep")

    def _sizes(self, given: int, ranks: int, plan: Callable[[nn.Module, ParallelDims], Any], axis: str) -> list[int]:
        sizes = [given]
        for size in divisors(ranks)[1:] if given == 1 and self._is_open else ():
            try:
                plan(self._module, self._dims(**{axis: size}))
            except ConfigError:
                continue
            sizes.append(size)
        return sizes

    def profile(self, mesh: ParallelConfig, in_stages: bool) -> Profile:
        is_tied = in_stages and mesh.tensor > 1 and self._given.tied > 0
        return dataclasses.replace(self._at(mesh.tensor, mesh.expert, is_tied), parallel=mesh)

    def _at(self, tensor: int, expert: int, is_tied: bool = False) -> Profile:
        if (tensor, expert, is_tied) not in self._profiles:
            self._profiles[tensor, expert, is_tied] = self._new(tensor, expert, is_tied)
        return self._profiles[tensor, expert, is_tied]

    def _new(self, tensor: int, expert: int, is_tied: bool) -> Profile:
        if is_tied:
            return _with_whole_ends(self._at(tensor, expert), self._at(1, expert))
        if tensor in self._tensor_sizes[1:-1]:
            most = self._tensor_sizes[-1]
            return _between(self._at(1, expert), self._at(most, expert), _progress(1, tensor, most))
        if expert in self._expert_sizes[2:-1]:
            least, most = self._expert_sizes[1], self._expert_sizes[-1]
            return _between(self._at(tensor, least), self._at(tensor, most), _progress(least, expert, most))
        return self._trace(self._dims(tp=tensor, ep=expert))


def _progress(least: int, size: int, most: int) -> float:
    """What a rank holds is a constant plus a part that falls as 1 / size."""
    return (1 / least - 1 / size) / (1 / least - 1 / most)


def _between(first: Any, second: Any, progress: float) -> Any:
    if type(first) is int and type(second) is int:
        return round(first + (second - first) * progress)
    if isinstance(first, tuple) and len(first) == len(second):
        return tuple(_between(*pair, progress) for pair in zip(first, second, strict=True))
    if isinstance(first, dict):
        # A tensor of any all-reduce is as large in each group, but there is none in a group of one.
        return {key: _between(first[key], second[key], 1 if key == "all_reduced" else progress) for key in second}
    if dataclasses.is_dataclass(first):
        return type(second)(**_between(vars(first), vars(second), progress))
    return second


def _with_whole_ends(sharded: Profile, whole: Profile) -> Profile:
    """A pipeline does not shard an embedding that is tied to the head."""

    def ends(inner: tuple[Any, ...], outer: tuple[Any, ...]) -> tuple[Any, ...]:
        return *outer[:1], *inner[1:-1], *outer[-1:]

    activations = {
        key: dataclasses.replace(each, layers=ends(each.layers, whole.activations[key].layers))
        for key, each in sharded.activations.items()
    }
    shards = ends(sharded.layer_shards, whole.layer_shards)
    return dataclasses.replace(sharded, activations=activations, layer_shards=shards, largest=whole.largest)
