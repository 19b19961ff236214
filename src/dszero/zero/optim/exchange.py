"""Moves tensors between their flat shards and their owners, with one asynchronous all-to-all for many."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from dszero.distributed import ranks
from dszero.state.flat_shard import FlatShardSpec


class Exchange:
    """Every rank lists the same tensors in the same order, and then calls `start` and `wait`.

    `shard` is this rank's flat shard. `whole` is the flat tensor, in the order of `split`, and is None but on `owner`.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = ranks.collective_device(device)
        self._outgoing: dict[int, list[Tensor]] = {}
        self._incoming: dict[int, list[Tensor]] = {}
        self._is_needed = False
        self._work: dist.Work | None = None
        self._received = torch.empty(0)

    def gather(self, shard: Tensor, split: FlatShardSpec, owner: int, whole: Tensor | None) -> None:
        self._is_needed = True
        if split.is_same_copy(ranks.rank(), owner):
            _add(self._outgoing, owner, shard)
        for source in split.owners_near(owner) if whole is not None else ():
            _add(self._incoming, source, whole[split.of(source)])  # type: ignore[index]

    def scatter(self, whole: Tensor | None, split: FlatShardSpec, owner: int, shard: Tensor) -> None:
        self._is_needed = True
        for holder in split.holders() if whole is not None else ():
            _add(self._outgoing, holder, whole[split.of(holder)])  # type: ignore[index]
        _add(self._incoming, owner, shard)

    def start(self) -> "Exchange":
        own = ranks.rank()
        for source, target in zip(self._outgoing.pop(own, ()), self._incoming.pop(own, ()), strict=True):
            target.copy_(source)
        if self._is_needed and ranks.world_size() > 1:
            parts = _in_order(self._outgoing)
            sent = torch.cat(parts).to(self._device) if parts else self._buffer(0)
            sizes = _bytes_by_rank(self._incoming)
            self._received = self._buffer(sum(sizes))
            self._work = dist.all_to_all_single(
                self._received, sent, sizes, _bytes_by_rank(self._outgoing), async_op=True
            )
        self._outgoing = {}
        return self

    def wait(self) -> None:
        if self._work is not None:
            self._work.wait()
            targets = _in_order(self._incoming)
            for target, part in zip(targets, self._received.split([*map(len, targets)]), strict=False):
                target.copy_(part)
        self._work = None
        self._incoming = {}
        self._received = torch.empty(0)

    def _buffer(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)


def _add(parts: dict[int, list[Tensor]], rank: int, tensor: Tensor) -> None:
    """Notes the bytes of `tensor`, so that one buffer serves all dtypes."""
    if tensor.numel():
        parts.setdefault(rank, []).append(tensor.view(torch.uint8))


def _in_order(parts: dict[int, list[Tensor]]) -> list[Tensor]:
    return [part for rank in sorted(parts) for part in parts[rank]]


def _bytes_by_rank(parts: dict[int, list[Tensor]]) -> Sequence[int]:
    return [sum(map(len, parts.get(rank, ()))) for rank in range(ranks.world_size())]
