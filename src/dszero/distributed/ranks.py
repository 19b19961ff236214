"""The ranks of this job, and how they come to one decision."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist

from dszero.errors import DSZeroError, raise_problems

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def collective_device(fallback: torch.device) -> torch.device:
    """Where a tensor must lie for a collective: NCCL takes no host tensors."""
    if fallback.type == "cpu" and dist.is_initialized() and dist.get_backend() == "nccl":
        return torch.device("cuda", torch.cuda.current_device())
    return fallback


def host_group(purpose: str = "decisions") -> dist.ProcessGroup | None:
    """A gloo group beside the default one. It neither waits for the device nor queues behind gradients."""
    return _group(dist.group.WORLD, tuple(range(world_size())), purpose) if dist.is_initialized() else None


def group_of(members: Iterable[int], on_host: bool = False) -> dist.ProcessGroup:
    """The one group of these ranks, with the job's timeout. The first time, every rank of the job must call this."""
    return _group(dist.group.WORLD, tuple(members), "decisions" if on_host else None)


@functools.cache
def _group(world: dist.ProcessGroup, members: tuple[int, ...], purpose: str | None) -> dist.ProcessGroup:
    if purpose is None and len(members) == world_size():
        return world
    timeout = world._get_backend(collective_device(torch.device("cpu"))).options._timeout
    return dist.new_group(list(members), timeout, backend="gloo" if purpose else None)


def forget_groups() -> None:
    """After the job's process group is destroyed. Their sockets and threads last as long as any reference."""
    _group.cache_clear()


def all_reduce_max(values: list[int], purpose: str = "decisions") -> list[int]:
    """The largest that any rank has of each value."""
    if world_size() == 1:
        return values
    tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=host_group(purpose))
    return tensor.tolist()


def are_equal(value: int, purpose: str = "decisions") -> bool:
    return not sum(all_reduce_max([value, -value], purpose))


def any_rank(flag: bool) -> bool:
    return bool(all_reduce_max([flag])[0])


def broadcast_object(value: T) -> T:
    """Rank 0's value, on every rank."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box, 0, group=host_group())
    return box[0]


def all_gather_object(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """Each rank's value, on every rank."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value, group=group or host_group())
    return values


@contextmanager
def failing_together(group: dist.ProcessGroup | None = None) -> Iterator[None]:
    """If the body raises one of our errors on any rank, raise that same error on all. The body may not communicate."""
    own: DSZeroError | None = None
    try:
        yield
    except DSZeroError as error:
        own = error
    for first in filter(None, all_gather_object(own, group)):
        raise first from (own.__cause__ if own else None)


def raise_together(problems: Iterable[str]) -> None:
    """Raises one `ConfigError` on every rank, if any rank has a problem."""
    raise_problems(problem for own in all_gather_object(list(problems)) for problem in own)
