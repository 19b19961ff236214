"""Reimplements DeepCompile's CUDA-only native extension on `torch.distributed`, for devices without CUDA.

It follows the semantics of the C++ source (`csrc/compile` in DeepSpeed), so that its runs are representative of CUDA:

- Each graph id has an executor, which accepts only the parameters that it was registered with.
- Gradients are divided by the world size and bucketed. A bucket is reduced when it is full or the backward ends.
- An executor's first reduction of a parameter overwrites its buffer. Later ones add, until accumulation ends.
- An all-gathered weight is reused until its last user releases it, which frees its storage. A persistent one is
  reused until the accumulation window ends.

Stage 1's executor and the offloading of activations and parameters are left out, since dszero does not use them.
"""

import functools
import math
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from dszero.distributed.gloo import SumAtOwners, sends_to_owners
from dszero.state.flat_shard import FlatShardSpec

_BUCKETS = 2


@dataclass
class _Parameter:
    shape: tuple[int, ...]
    weight: Tensor
    gradient: Tensor
    offset: int
    is_persistent: bool = False
    gathered: Tensor | None = None
    is_valid: bool = False
    gathering: list[Any] = field(default_factory=list)


@dataclass
class _Bucket:
    values: Tensor
    channel: int
    used: int = 0
    parts: list[tuple[int, Tensor]] = field(default_factory=list)
    work: Any = None


class _Executor:
    def __init__(self, ids: list[int]) -> None:
        self.has_reduced = dict.fromkeys(ids, False)
        self.users_left = dict.fromkeys(ids, 0)
        self.buckets: dict[torch.dtype, list[_Bucket]] = {}
        """Buckets per dtype. The first is being filled, and the others may be in flight."""
        self.ends_window = False


class Runtime:
    def __init__(self) -> None:
        self.cleanup()

    def init(self, group: dist.ProcessGroup, config: Any, bucket_size: int) -> None:
        self.cleanup()
        self._group = group
        self._bucket_size = bucket_size

    def cleanup(self) -> None:
        self._parameters: dict[int, _Parameter] = {}
        self._executors: dict[int, _Executor] = {}
        self._is_profiling = False
        self.splits: dict[int, FlatShardSpec] = {}
        """Shard layout per parameter id. The native runtime needs none, but on gloo it is faster to send to owners."""

    def reset(self) -> None:
        self._executors.clear()

    def enable_profiling(self, on: bool) -> None:
        self._is_profiling = on

    def is_profiling(self) -> bool:
        return self._is_profiling

    def register_param(self, number: int, shape: Any, weight: Tensor, gradient: Tensor, offset: int) -> None:
        self._parameters[number] = _Parameter(tuple(shape), weight, gradient.zero_(), offset)

    def register_z3_param(self, number: int, shape: Any, weight: Tensor, gradient: Tensor, keep: bool, _: Any) -> None:
        self.register_param(number, shape, weight, gradient, self._group.rank() * gradient.numel())
        self._parameters[number].is_persistent = keep

    def update_param_grad_buffer(self, number: int, gradient: Tensor, offset: int) -> None:
        self._parameters[number].gradient = gradient.zero_()
        self._parameters[number].offset = offset

    def register_graph_z2(self, graph: int, ids: list[int]) -> None:
        self._executors[graph] = _Executor(ids)

    register_graph_z3 = register_graph_z2

    def start_backward(self, ends_window: bool) -> None:
        for executor in self._executors.values():
            executor.ends_window = ends_window

    # Reductions

    def reduce_grad(self, gradient: Tensor, graph: int, number: int) -> Tensor:
        if not self._is_profiling:
            executor = self._executors[graph]
            size = gradient.numel()
            empty = [_Bucket(gradient.new_empty(0), channel) for channel in range(_BUCKETS)]
            buckets = executor.buckets.setdefault(gradient.dtype, empty)
            if buckets[0].used + size > len(buckets[0].values):
                self._flush(executor, buckets)
            bucket = buckets[0]
            if size > len(bucket.values):
                bucket.values = gradient.new_empty(max(size, self._bucket_size))
            part = bucket.values[bucket.used : bucket.used + size]
            torch.div(gradient, self._group.size(), out=part.view(gradient.shape))
            bucket.used += size
            bucket.parts.append((number, part))
        return gradient.new_empty(0)

    def _flush(self, executor: _Executor, buckets: list[_Bucket]) -> None:
        """Starts reducing the current bucket, then finishes the oldest in-flight bucket and reuses it."""
        sent = buckets.pop(0)
        if sent.parts:
            sent.work = self._start_reduction(sent)
        buckets.append(sent)
        free = buckets[0]
        if free.work is not None:
            free.work.wait()
        for number, part in free.parts:
            parameter = self._parameters[number]
            own = part[parameter.offset : parameter.offset + parameter.gradient.numel()]
            target = parameter.gradient.view(-1)[: len(own)]
            (target.add_ if executor.has_reduced[number] else target.copy_)(own)
            executor.has_reduced[number] = True
        free.used = 0
        free.parts = []
        free.work = None

    def _start_reduction(self, bucket: _Bucket) -> Any:
        if not sends_to_owners(bucket.values, self._group):
            return dist.all_reduce(bucket.values[: bucket.used], group=self._group, async_op=True)
        splits = [self.splits[number] for number, _ in bucket.parts]
        shards = ((owner, split.of(owner)) for split in splits for owner in split.owners())
        runs = [(owner, sum(own.stop - own.start for _, own in run)) for owner, run in groupby(shards, itemgetter(0))]
        parts = bucket.values[: bucket.used].split([size for _, size in runs])
        return SumAtOwners(
            [(owner, part) for (owner, _), part in zip(runs, parts, strict=True)], self._group, bucket.channel
        )

    def end_backward(self, _: Any, graph: int, release_buckets: bool) -> None:
        executor = self._executors[graph]
        for buckets in executor.buckets.values():
            for _ in range(_BUCKETS):
                self._flush(executor, buckets)
        for number in executor.has_reduced if executor.ends_window else ():
            executor.has_reduced[number] = self._parameters[number].is_valid = False
        if release_buckets:
            executor.buckets.clear()

    # All-gathers

    def allgather_param(self, _: Any, graph: int, number: int, dtype: torch.dtype | None = None) -> Tensor:
        parameter = self._parameters[number]
        group = self._group
        dtype = dtype or parameter.weight.dtype
        if not parameter.is_valid:
            if parameter.gathered is None:
                parameter.gathered = parameter.weight.new_empty(group.size() * len(parameter.weight), dtype=dtype)
            parts = parameter.gathered.view(group.size(), -1).unbind()
            parts[group.rank()].copy_(parameter.weight.detach())
            # On gloo, these broadcasts take a third of the time of an all-gather.
            parameter.gathering = [group.broadcast(part, rank) for rank, part in enumerate(parts)]
            parameter.is_valid = True
        assert parameter.gathered is not None
        if parameter.gathered.dtype != dtype:
            self.wait_allgather(parameter.gathered, graph, number)
        return parameter.gathered.to(dtype)[: math.prod(parameter.shape)].view(parameter.shape)

    def allgather_meta(self, like: Tensor, graph: int, number: int, dtype: torch.dtype | None = None) -> Tensor:
        parameter = self._parameters[number]
        return like.new_empty(parameter.shape, dtype=dtype or parameter.weight.dtype)

    def prefetch_params_fused(self, graph: int, _: Any, ids: list[int], dtypes: Any = None) -> None:
        for number, dtype in zip(ids, dtypes or [None] * len(ids), strict=True):
            self.allgather_param(None, graph, number, dtype)

    def wait_allgather(self, weight: Tensor, graph: int, number: int) -> Tensor:
        gathering = self._parameters[number].gathering
        while gathering:
            gathering.pop().wait()
        return weight

    def release_param(self, result: Tensor, graph: int, number: int, users: int) -> Tensor:
        left = self._executors[graph].users_left
        parameter = self._parameters[number]
        left[number] = (left[number] or users) - 1
        if not left[number] and not parameter.is_persistent:
            if parameter.gathered is not None:
                parameter.gathered.untyped_storage().resize_(0)
            self.invalidate_gathered_param(number)
        return result

    def set_persistent(self, number: int) -> None:
        self._parameters[number].is_persistent = True

    def invalidate_gathered_param(self, number: int) -> None:
        if not (parameter := self._parameters[number]).is_persistent:
            parameter.gathered = None
            parameter.is_valid = False

    def clear_all_gathered_params(self) -> None:
        for number in self._parameters:
            self.invalidate_gathered_param(number)


@functools.cache
def runtime() -> Runtime:
    """Creates the runtime and defines `torch.ops.dc`. The native extension then cannot load in this process."""
    it = Runtime()
    operations = {
        "reduce_grad(Tensor a, int graph_id, int id) -> Tensor": (it.reduce_grad, lambda a, *_: a.new_empty(0)),
        "end_backward(Any deps, int graph_id, bool release_reduce_buckets) -> ()": (it.end_backward, _nothing),
        "allgather_param(Tensor a, int graph_id, int id, ScalarType? dtype=None) -> Tensor": (
            it.allgather_param,
            it.allgather_meta,
        ),
        "prefetch_params_fused(int graph_id, Tensor[] params, int[] ids, ScalarType[]? dtypes=None) -> ()": (
            it.prefetch_params_fused,
            _nothing,
        ),
        "wait_allgather(Tensor(a) a, int graph_id, int id) -> Tensor(a)": (it.wait_allgather, _first),
        "release_param(Tensor(a) a, int graph_id, int id, int n_users) -> Tensor(a)": (it.release_param, _first),
        # DeepCompile looks these up, even where no pass adds them.
        "free_tensors(Tensor[] a) -> ()": (_only_on_cuda, _nothing),
        "reload_parameter(Tensor a, int graph_id, int id) -> ()": (_only_on_cuda, _nothing),
        **{
            f"{name}(Tensor a, int graph_id, int id) -> Tensor": (_only_on_cuda, _first)
            for name in ("offload_tensor", "reload_tensor", "wait_offload", "wait_reload")
        },
    }
    vars(it)["library"] = library = torch.library.Library("dc", "FRAGMENT")  # The ops die with the Library object.
    for schema, (kernel, meta) in operations.items():
        name = library.define(schema)
        library.impl(name, kernel, "CompositeExplicitAutograd")
        library.impl(name, meta, "Meta")
    return it


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _first(tensor: Tensor, *_: Any) -> Tensor:
    return tensor


def _only_on_cuda(*_: Any) -> NoReturn:
    raise NotImplementedError("DeepCompile frees and offloads activations only with its native ops, on CUDA.")
