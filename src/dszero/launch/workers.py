"""Makes a data loader's workers live exactly as long as their rank."""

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
    """torchrun and SLURM signal the workers too, whose death would fail the step before the save. And the worker of a
    killed rank may block on its queue for ever, with that rank's sockets open, so that no other rank notices."""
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
