"""Ties the lifetime of a data loader's workers to that of their rank."""

import multiprocessing
import os
import signal
import sys
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.utils.data._utils import worker

from dszero.utils.patching import replaced

_torchs_loop = worker._worker_loop
_SIGNALS = {signal.SIGTERM, signal.SIGUSR1}


def bound_workers() -> AbstractContextManager[Any]:
    """Makes workers ignore signals from torchrun and SLURM, since a dead worker would fail the step before the save.
    Workers also exit with their rank, or they could block with its sockets open and hide its death from other ranks."""
    return replaced(worker, "_worker_loop", _loop) if sys.platform == "linux" else nullcontext()


def _loop(*args: Any, **kwargs: Any) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    threading.Thread(target=_follow, args=(os.getppid(),), name="dszero-worker", daemon=True).start()
    _torchs_loop(*args, **kwargs)


def _follow(parent: int) -> None:
    rank = getattr(multiprocessing.parent_process(), "pid", parent)
    while os.getppid() == parent:
        heard = signal.sigtimedwait(_SIGNALS, 0.5)
        if heard is not None and (heard.si_pid, heard.si_signo) == (rank, signal.SIGTERM):
            break
    os._exit(0)
