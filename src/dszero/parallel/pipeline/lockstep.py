"""Keeps the ranks of one pipeline stage together, since its layers' collectives need all of them."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from dszero.distributed.dims import SAME_BATCH, ParallelDims
from dszero.distributed.order import CollectiveOp
from dszero.errors import PipelineError

_FAILED = -1
_ENDED = 0
_TO_FAIL_TOGETHER = timedelta(seconds=20)


class LeftAlone(PipelineError):
    """Another expert-parallel rank has failed, or has taken another path."""


class FailedAlone(Exception):
    """The ranks that share this one's batch wait in a collective. Only the end of this process frees them."""


class Lockstep:
    """Expert-parallel ranks compare where they are, on the host. `CollectiveOrder` cannot: stages have other ops."""

    def __init__(self, dims: ParallelDims) -> None:
        self._group = dims.group("ep", on_host=True) if dims.ep > 1 else None
        self._has_parted = False
        self._sharers = next(each for each in dims.ranks_along(*SAME_BATCH) if dims.rank in each)

    @contextmanager
    def together(self) -> Iterator[None]:
        """All ranks of the group run this block, and it raises on all if it raises on one."""
        self._has_parted = False
        try:
            yield
        except Exception:
            if not self._has_parted:
                self._extremes(_FAILED)
            raise
        self._require_same(_ENDED, CollectiveOp("ends a micro-batch's forward or backward"))

    def require_company(self, error: Exception) -> None:
        """Waits for the ranks that share the batch to fail too. It asks the store, as they may be in any collective."""
        if len(self._sharers) > 1:
            store = dist.PrefixStore(f"dszero/failures/{self._sharers}", dist.distributed_c10d._get_default_store())
            count = store.add(str(dist.get_rank()), 1)
            store.set(f"{dist.get_rank()}/{count}", "")
            try:
                store.wait([f"{rank}/{count}" for rank in self._sharers], _TO_FAIL_TOGETHER)
            except RuntimeError:
                raise FailedAlone from error

    def check(self, op: CollectiveOp) -> None:
        self._require_same(1 + zlib.crc32(op.description.encode()), op)

    def fewest(self, micro_batches: int) -> int:
        """Returns the smallest count of any rank, since the last batches of an epoch may differ in their rows."""
        lowest, _ = self._extremes(micro_batches)
        if lowest == _FAILED:
            raise self._parted(CollectiveOp("splits its batch"))
        return lowest

    def differ(self, factor: float) -> bool:
        lowest, highest = self._extremes(zlib.crc32(f"{factor:.7g}".encode()))
        return lowest != highest

    def _require_same(self, code: int, op: CollectiveOp) -> None:
        if self._has_parted or self._extremes(code) != (code, code):
            raise self._parted(op)

    def _parted(self, op: CollectiveOp) -> LeftAlone:
        self._has_parted = True
        return LeftAlone(f"This rank {op.description}, and another of its expert-parallel group does not. {op.advice}")

    def _extremes(self, code: int) -> tuple[int, int]:
        if self._group is None:
            return code, code
        with torch._C.DisableTorchFunction():
            dist.all_reduce(values := torch.tensor([-code, code], device="cpu"), dist.ReduceOp.MAX, self._group)
            lowest, highest = values.tolist()
        return -lowest, highest
