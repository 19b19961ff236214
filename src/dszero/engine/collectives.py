"""The engine's collectives, made of those that the backend is good at. NCCL keeps its own.

gloo's all-gather and reduce-scatter go through copies of the whole tensor, and take two to four times as long as these.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_FEW_RANKS = 4
"""With more, sending straight to an owner overloads it, and a ring is faster."""


def install(backend: Any) -> None:
    """`backend` is DeepSpeed's wrapper of `torch.distributed`."""
    for name, ours in (("all_gather_function", _all_gather), ("reduce_scatter_function", _reduce_scatter)):
        if not isinstance(original := getattr(backend, name), functools.partial):
            setattr(backend, name, functools.partial(ours, original))


def average_in_place(original: Callable[..., None], slices: list[Any], dtype: torch.dtype, **options: Any) -> None:
    """For `allreduce_and_scatter` at stages 1 and 2, which copies a flat bucket to flatten it, and back."""
    group, parts = options["process_group"], [part for _, part, _ in slices]
    if any(len(owners) > 1 or output is not None or part.dtype != dtype for owners, part, output in slices):
        original(slices, dtype, **options)
    elif _sends_to_owners(parts[0], group):
        _sum_at_owners([(min(owners), part) for owners, part, _ in slices], group)
    else:
        dist.all_reduce(parts[0].as_strided([sum(map(len, parts))], [1]), group=group)


@torch.no_grad()
def _all_gather(original: Any, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool) -> Any:
    group = group or dist.group.WORLD
    if not _is_gloo(output_tensor, group) or not input_tensor.numel():
        return original(output_tensor=output_tensor, input_tensor=input_tensor, group=group, async_op=async_op)
    parts = output_tensor.detach().view(group.size(), -1).unbind()
    parts[group.rank()].copy_(input_tensor.view(-1))  # It does nothing if the two are one.
    work = _Works([group.broadcast(part, rank) for rank, part in enumerate(parts)])
    return work if async_op else work.wait()


@torch.no_grad()
def _reduce_scatter(original: Any, output: Tensor, whole: Tensor, op: Any, group: Any, async_op: bool) -> Any:
    group = group or dist.group.WORLD
    parts = whole.view(group.size(), -1).unbind()
    is_in_place = output.data_ptr() == parts[group.rank()].data_ptr()
    if async_op or op != dist.ReduceOp.SUM or not is_in_place or not _sends_to_owners(whole, group):
        return original(output, whole, op=op, group=group, async_op=async_op)
    return _sum_at_owners(list(enumerate(parts)), group)


@torch.no_grad()
def _sum_at_owners(parts: Sequence[tuple[int, Tensor]], group: dist.ProcessGroup) -> None:
    """Only its owner gets the sum of a part, which halves the traffic of an all-reduce."""
    rank, numbered = group.rank(), [(tag, owner, part) for tag, (owner, part) in enumerate(parts) if part.numel()]
    sends = _Works([group.send([part], owner, tag) for tag, owner, part in numbered if owner != rank])
    for tag, _, part in (each for each in numbered if each[1] == rank):
        received = torch.empty_like(part)
        for other in (other for other in range(group.size()) if other != rank):
            group.recv([received], other, tag).wait()
            part.add_(received)
    sends.wait()


def _is_gloo(tensor: Tensor, group: dist.ProcessGroup) -> bool:
    return tensor.device.type == "cpu" and dist.get_backend(group) == "gloo"


def _sends_to_owners(tensor: Tensor, group: dist.ProcessGroup) -> bool:
    return _is_gloo(tensor, group) and group.size() <= _FEW_RANKS


class _Works:
    def __init__(self, works: list[dist.Work]) -> None:
        self._works = works

    def wait(self) -> None:
        while self._works:
            self._works.pop().wait()
