"""Stage 3 and experts communicate inside a step. This stops ranks that part ways, before they do.

Asking the other ranks each time would be slow. So a rank asks only where the steps so far do not tell what comes next.
"""

from collections.abc import Sequence

from dszero.engine import ranks
from dszero.engine.watch import Watch
from dszero.errors import ShardError

_VARIES = -1
_MOST_EVENTS_A_STEP = 50_000
"""Generating text has no end of them, and each would be remembered."""


class Lockstep:
    def __init__(self, events: Sequence[str], advice: str) -> None:
        """`events` describes all that a rank may do, in the same order on every rank. The first ends a step."""
        self._events, self._advice = events, advice
        self._after: dict[tuple[int, int], int] = {}
        self._place = (0, 0)
        """How many events this step has had, and the latest."""

    def pass_through(self, event: int) -> None:
        watch, place = Watch.current, self._place
        self._place = (place[0] + 1, event) if event else (0, 0)
        if watch is None or place[0] > _MOST_EVENTS_A_STEP:
            return
        # A rank's position is even once it is past an event, and odd while one has surprised it.
        start, expected = watch.position, self._after.get(place)
        if expected != event:
            if expected is not None and expected != _VARIES:
                watch.position = start + 1
                positions = watch.await_positions(lambda each: min(each) > start or max(each) > start + 1)
                if positions is None or max(positions) > start + 1:
                    raise self._parted({f"rank {ranks.rank()}": event, "another rank": expected})
            self._require_on_all_ranks(event)
            self._after[place] = event if expected is None else _VARIES
        watch.position = start + 2

    def _require_on_all_ranks(self, event: int) -> None:
        if not ranks.are_equal(event, "lockstep"):
            events = ranks.from_all(event, ranks.host_group("lockstep"))
            raise self._parted({f"rank {events.index(each)}": each for each in dict.fromkeys(events)})

    def _parted(self, events: dict[str, int]) -> ShardError:
        doings = ", while ".join(f"{who} {self._events[event]}" for who, event in events.items())
        return ShardError(f"Some parameters are used on some ranks only, or in another order: {doings}. {self._advice}")
