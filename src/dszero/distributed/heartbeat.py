"""A thread on each rank that hears from all the others once a second, whatever the main threads wait for."""

import threading
import time
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from dszero.distributed import ranks

_SECONDS_TO_FAIL_TOO = 3
"""An error that all ranks raise does not reach them at one moment."""
_RANKS_PER_SECOND = 256


class Heartbeat:
    """Lasts for one call of the Trainer. It ends on all ranks together: when all have left, or soon after one fails."""

    current: ClassVar["Heartbeat | None"] = None

    def __init__(self, report: Callable[[], Any], on_trouble: Callable[[], None]) -> None:
        """After a failure, `reports` has each rank's `report()`, and the thread calls `on_trouble`."""
        self.signal = 0
        """What a signal has asked of any rank. It spreads to the others."""
        self.position = 0
        self.reports: list[Any] = []
        self.loss_of_contact: Exception | None = None
        self.has_left = threading.Event()
        self.has_ended = threading.Event()
        self._report = report
        self._on_trouble = on_trouble
        self._failed_at: float | None = None
        self._positions = [0]
        self._hurry = threading.Event()
        self._news = threading.Condition()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Every rank must call this."""
        if self._thread is None and ranks.world_size() > 1:
            group = ranks.host_group("heartbeat")
            self._thread = threading.Thread(target=self._run, args=(group,), name="dszero-heartbeat", daemon=True)
            self._thread.start()
            Heartbeat.current = self

    def leave(self, failed: bool, seconds: float | None) -> bool:
        """Wait for the watch to end. False if it has not within `seconds`, because some rank is frozen."""
        self._failed_at = time.monotonic() if failed else None
        self.has_left.set()
        self._hurry.set()
        if self._thread is None:
            return True
        Heartbeat.current = None
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def await_positions(self, are_decisive: Callable[[list[int]], bool]) -> list[int] | None:
        """Every rank's `position`, once they tell what the caller needs to know. None if the watch ends first."""
        self._hurry.set()
        with self._news:
            self._news.wait_for(lambda: self.has_ended.is_set() or are_decisive(self._positions))
            self._hurry.clear()
            return self._positions if are_decisive(self._positions) else None

    def _run(self, group: dist.ProcessGroup) -> None:
        try:
            if self._listen(group):
                self.reports = ranks.all_gather_object(self._report(), group)
        except RuntimeError as error:
            self.loss_of_contact = error
        with self._news:
            self.has_ended.set()
            self._news.notify_all()
        if self.reports or self.loss_of_contact:
            self._on_trouble()

    def _listen(self, group: dist.ProcessGroup) -> bool:
        """Returns whether a rank has failed."""
        while True:
            self._hurry.wait(max(1, group.size() / _RANKS_PER_SECOND))
            has_left = self.has_left.is_set()
            failed_at = self._failed_at
            is_due = failed_at is not None and time.monotonic() > failed_at + _SECONDS_TO_FAIL_TOO
            own = torch.tensor([[has_left, failed_at is not None, is_due, self.signal, self.position]] * group.size())
            # Each rank talks to each, so that all notice a lost one at once. A ring would tell only its neighbours.
            dist.all_to_all_single(heard := torch.empty_like(own), own, group=group)
            left, failed, due, signals, positions = heard.T.tolist()
            if max(signals) > self.signal:
                self.signal = max(signals)
            with self._news:
                self._positions = positions
                self._news.notify_all()
            if all(left) or any(due):
                return any(failed)
