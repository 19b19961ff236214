"""A background thread per rank that exchanges status with all ranks once a second, even if the main thread blocks."""

import threading
import time
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from dszero.distributed import ranks

_SECONDS_TO_FAIL_TOO = 3
"""Grace period after a failure, because ranks that raise the same error do not all raise it at the same time."""
_RANKS_PER_SECOND = 256


class Heartbeat:
    """Heartbeat for one Trainer call. It ends on all ranks together, once all have left or soon after one fails."""

    current: ClassVar["Heartbeat | None"] = None

    def __init__(self, report: Callable[[], Any], on_trouble: Callable[[], None]) -> None:
        """After a failure, `reports` has each rank's `report()`, and the thread calls `on_trouble`."""
        self.signal = 0
        """The highest request that an OS signal has made on any rank. The heartbeat propagates it to all ranks."""
        self.position = 0
        self.reports: list[Any] = []
        self.loss_of_contact: Exception | None = None
        self.has_left = threading.Event()
        self.has_ended = threading.Event()
        self._report = report
        self._on_trouble = on_trouble
        self._failed_at: float | None = None
        self._positions = [0]
        self._wake_up = threading.Event()
        self._news = threading.Condition()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Starts the heartbeat thread. Every rank must call this."""
        if self._thread is None and ranks.world_size() > 1:
            group = ranks.host_group("heartbeat")
            self._thread = threading.Thread(target=self._run, args=(group,), name="dszero-heartbeat", daemon=True)
            self._thread.start()
            Heartbeat.current = self

    def leave(self, failed: bool, seconds: float | None) -> bool:
        """Waits for the heartbeat to end. Returns False after `seconds`, which means that some rank is hung."""
        self._failed_at = time.monotonic() if failed else None
        self.has_left.set()
        self._wake_up.set()
        if self._thread is None:
            return True
        Heartbeat.current = None
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def await_positions(self, are_decisive: Callable[[list[int]], bool]) -> list[int] | None:
        """Returns every rank's `position` once `are_decisive` accepts them, or None if the heartbeat ends first."""
        self._wake_up.set()
        with self._news:
            self._news.wait_for(lambda: self.has_ended.is_set() or are_decisive(self._positions))
            self._wake_up.clear()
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
        """Exchanges heartbeats until all ranks have left or one has failed. Returns whether any rank failed."""
        while True:
            self._wake_up.wait(max(1, group.size() / _RANKS_PER_SECOND))
            has_left = self.has_left.is_set()
            failed_at = self._failed_at
            is_due = failed_at is not None and time.monotonic() > failed_at + _SECONDS_TO_FAIL_TOO
            own = torch.tensor([[has_left, failed_at is not None, is_due, self.signal, self.position]] * group.size())
            # With all-to-all, every rank notices a lost rank at once. In a ring, only the adjacent ranks would.
            dist.all_to_all_single(heard := torch.empty_like(own), own, group=group)
            left, failed, due, signals, positions = heard.T.tolist()
            if max(signals) > self.signal:
                self.signal = max(signals)
            with self._news:
                self._positions = positions
                self._news.notify_all()
            if all(left) or any(due):
                return any(failed)
