"""Stage 3 and experts communicate inside a step. This stops ranks that part ways, before they do.

Asking the other ranks each time would be slow. So a rank asks only where the steps so far do not tell what comes next.
"""

import zlib
from typing import NamedTuple

from dszero.distributed import ranks
from dszero.distributed.heartbeat import Heartbeat
from dszero.errors import ShardError

_MOST_TURNS_A_STEP = 50_000
"""Generating text has no end of them, and each would be remembered."""


class CollectiveOp(NamedTuple):
    """Something that all ranks must do together."""

    doing: str
    advice: str = ""
    number: int = 0
    """Tells apart those that read alike."""


_END, _VARIES = CollectiveOp("ends its step"), CollectiveOp("")


class CollectiveOrder:
    def __init__(self) -> None:
        self._after: dict[tuple[int, CollectiveOp], CollectiveOp] = {}
        self._place = (0, _END)
        """How many turns this step has had, and the latest."""

    def end_step(self) -> None:
        self.pass_through(_END)

    def pass_through(self, turn: CollectiveOp) -> None:
        heartbeat, place = Heartbeat.current, self._place
        self._place = (0 if turn is _END else place[0] + 1, turn)
        if heartbeat is None or place[0] > _MOST_TURNS_A_STEP:
            return
        # A rank's position is even once it is past a turn, and odd while one has surprised it.
        start, expected = heartbeat.position, self._after.get(place)
        if expected != turn:
            if expected is not None and expected is not _VARIES:
                heartbeat.position = start + 1
                positions = heartbeat.await_positions(lambda each: min(each) > start or max(each) > start + 1)
                if positions is None or max(positions) > start + 1:
                    raise _parted({f"rank {ranks.rank()}": turn, "another rank": expected})
            _require_on_all_ranks(turn)
            self._after[place] = turn if expected is None else _VARIES
        heartbeat.position = start + 2


def _require_on_all_ranks(turn: CollectiveOp) -> None:
    if not ranks.are_equal(zlib.crc32(repr(turn).encode()), "lockstep"):
        turns = ranks.all_gather_object(turn, ranks.host_group("lockstep"))
        raise _parted({f"rank {turns.index(each)}": each for each in dict.fromkeys(turns)})


def _parted(turns: dict[str, CollectiveOp]) -> ShardError:
    doings = ", while ".join(f"{who} {turn.doing}" for who, turn in turns.items())
    advice = " ".join(dict.fromkeys(turn.advice for turn in turns.values() if turn.advice))
    return ShardError(f"Some parameters are used on some ranks only, or in another order: {doings}. {advice}")
