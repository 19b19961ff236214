"""Checks that all ranks issue their collectives in the same order, before a mismatch hangs them or mixes up data."""

import zlib
from typing import NamedTuple, TypeVar

from dszero.distributed import ranks
from dszero.distributed.heartbeat import Heartbeat
from dszero.errors import ShardError

T = TypeVar("T")
_MAX_OPS_PER_STEP = 50_000
"""Limit on checked ops per step. Text generation issues an unbounded number, and each would be recorded."""


class CollectiveOp(NamedTuple):
    description: str
    advice: str = ""
    number: int = 0
    """Distinguishes ops with the same description."""


_END = CollectiveOp("ends its step")
_VARIES = CollectiveOp("")


class CollectiveOrder:
    """Records the sequence of collective ops, so that a step that repeats it needs no extra communication.

    A rank that deviates from the recorded order learns through the heartbeat whether all other ranks did too.
    """

    def __init__(self) -> None:
        self.is_active = False
        """Whether anything in this run communicates inside a step."""
        self.reset()

    def reset(self) -> None:
        self._next: dict[tuple[int, CollectiveOp], CollectiveOp] = {}
        self._latest = (0, _END)
        """The number of ops in this step so far, and the last of them."""

    def end_step(self) -> None:
        if self.is_active:
            self.check(_END)

    def check(self, op: CollectiveOp) -> None:
        """Raises if another rank issues a different op at this point. Call it before issuing `op`."""
        heartbeat = Heartbeat.current
        previous = self._latest
        self._latest = (0 if op is _END else previous[0] + 1, op)
        if heartbeat is None or previous[0] > _MAX_OPS_PER_STEP:
            return
        # A rank's position is even after an op, and odd while it waits at an unexpected one.
        start = heartbeat.position
        expected = self._next.get(previous)
        if expected != op:
            if expected is not None and expected is not _VARIES:
                heartbeat.position = start + 1
                positions = heartbeat.await_positions(lambda each: min(each) > start or max(each) > start + 1)
                if positions is None or max(positions) > start + 1:
                    raise _mismatch({f"rank {ranks.rank()}": op, "another rank": expected})
            if ops := differing(op):
                raise _mismatch({f"rank {ops.index(each)}": each for each in dict.fromkeys(ops)})
            self._next[previous] = op if expected is None else _VARIES
        heartbeat.position = start + 2


def differing(value: T) -> list[T] | None:
    """Returns every rank's `value` if they differ, or None if not, which costs one small all-reduce on the host."""
    if ranks.are_equal(zlib.crc32(repr(value).encode()), "order"):
        return None
    return ranks.all_gather_object(value, ranks.host_group("order"))


def _mismatch(ops: dict[str, CollectiveOp]) -> ShardError:
    found = ", while ".join(f"{rank} {op.description}" for rank, op in ops.items())
    advice = " ".join(dict.fromkeys(op.advice for op in ops.values() if op.advice))
    return ShardError(f"Some parameters are used on some ranks only, or in another order: {found}. {advice}")
