"""Manages the subprocesses that local rank 0 starts for the other ranks of its node."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from dszero.launch.failures import SECONDS_TO_NOTICE, end_process


class Children:
    def __init__(self, commands: Sequence[Sequence[str]], cwd: str | None) -> None:
        self.failure: str | None = None
        """Description of how the first failed child exited."""
        self.parent_has_failed = False
        """Whether the parent has failed too. If so, it exits by itself after its own clean-up."""
        # PR_SET_PDEATHSIG fires when the spawning thread exits, and only the main thread lives long enough.
        binds = sys.platform == "linux" and threading.current_thread() is threading.main_thread()
        bond = [sys.executable, "-IS", str(Path(__file__).with_name("bound.py")), str(os.getpid())] * binds
        self.processes = [
            subprocess.Popen([*bond, *command], env={**os.environ, "LOCAL_RANK": str(rank)}, cwd=cwd)
            for rank, command in enumerate(commands, 1)
        ]
        self._is_over = threading.Event()
        threading.Thread(target=self._observe, name="dszero-children", daemon=True).start()

    def wait(self) -> None:
        """Blocks until all children have exited or one has failed."""
        while self._are_running():
            time.sleep(0.05)

    def look(self) -> str | None:
        """Returns `failure` after waiting up to a second, since a dying child's sockets close before it exits."""
        deadline = time.monotonic() + 1
        while self._are_running() and time.monotonic() < deadline:
            time.sleep(0.05)
        return self.failure

    def kill(self, seconds_to_end: float = 0) -> None:
        self._is_over.set()
        deadline = time.monotonic() + seconds_to_end
        while time.monotonic() < deadline and any(process.poll() is None for process in self.processes):
            time.sleep(0.05)
        for process in self.processes:
            process.kill()
            process.wait()

    def _are_running(self) -> bool:
        for rank, process in enumerate(self.processes, 1):
            if (status := process.poll()) and not self.failure and not self._is_over.is_set():
                how = f"ended with status {status}" if status > 0 else f"was killed by {_name_of(-status)}"
                self.failure = f"Local rank {rank} {how}."
        return not self.failure and any(process.returncode is None for process in self.processes)

    def _observe(self) -> None:
        """Ends the parent after a child fails, since it may be stuck waiting for that child at the rendezvous."""
        while self._are_running() and not self._is_over.wait(0.2):
            pass
        while self.failure and not self._is_over.wait(SECONDS_TO_NOTICE + 2):
            if not self.parent_has_failed:
                self.kill()
                end_process(self.failure)


def _name_of(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
