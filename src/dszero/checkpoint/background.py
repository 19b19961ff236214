"""Runs a checkpoint save in a background thread while training continues."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from dszero.distributed import ranks


class BackgroundSave:
    """Runs one save at a time. The job fails on every rank or on none, so all ranks raise at the same call."""

    def __init__(self) -> None:
        self._running: Future[None] | None = None
        self._afterwards: list[Callable[[], None]] = []

    def start(self, job: Callable[[], None]) -> None:
        executor = ThreadPoolExecutor(1, "dszero-save")
        self._running = executor.submit(job)
        executor.shutdown(wait=False)

    def after_success(self, action: Callable[[], None]) -> None:
        """Runs `action` once the save has succeeded, so that an old checkpoint is never deleted too early."""
        if self._running is None:
            action()
        else:
            self._afterwards.append(action)

    def poll(self) -> None:
        """Finishes the save if it has ended on every rank. Every rank must call this."""
        if self._running is not None and not ranks.any_rank(not self._running.done()):
            self.finish()

    def finish(self) -> None:
        running = self._running
        self._running = None
        afterwards = self._afterwards
        self._afterwards = []
        if running is not None:
            running.result()
        for action in afterwards:
            action()
