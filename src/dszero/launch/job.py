"""Tracks the ranks that this process launched, and the state to restore before it can launch again."""

import atexit
import gc
import os
import sys
import time
import traceback

import torch
import torch.distributed as dist

from dszero.distributed.dims import forget_groups
from dszero.errors import RankError
from dszero.launch.children import Children
from dszero.launch.failures import STATUS, end_process
from dszero.launch.hydra_job import HydraJob
from dszero.utils.environment import read_variables, restore_variables
from dszero.zero import runtime

_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "LOCAL_RANK", "WORLD_SIZE", "OMP_NUM_THREADS")
_SECONDS_TO_CLEAN_UP = 5


def leave_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
        forget_groups()
        runtime.forget_job()
        # gloo's threads need the interpreter to free their last tensors, and abort the process if it is shutting down.
        time.sleep(0.1)


class Job:
    """A job lasts as long as the Hydra job, or else the process, since the other ranks also run the whole script."""

    current: "Job | None" = None

    def __init__(self) -> None:
        self.children: Children | None = None
        self._variables = read_variables(*_VARIABLES)
        self._threads = torch.get_num_threads()
        self._process = os.getpid()
        Job.current = self
        atexit.register(self._at_exit)
        if hydra := HydraJob.current():
            self._is_of_a_sweep = hydra.is_of_a_sweep
            hydra.at_end(self._end)

    def _end_children(self, has_failed: bool) -> str | None:
        """Ends the children. Returns a child's failure, unless this rank has already failed itself."""
        if self.children is None:
            return None
        if not has_failed:
            self.children.wait()
        self.children.kill(_SECONDS_TO_CLEAN_UP)
        return None if has_failed else self.children.failure

    def _end(self, error: BaseException | None) -> BaseException | None:
        atexit.unregister(self._at_exit)
        if error is None:  # If this rank returned early, the others may be waiting for it.
            leave_process_group()
        failure = self._end_children(error is not None)
        Job.current = None
        leave_process_group()
        restore_variables(self._variables)
        torch.set_num_threads(self._threads)
        error = RankError(failure) if failure else error
        if error and self._is_of_a_sweep:  # The sweep stores the error, and its frames would keep the model alive.
            traceback.print_exception(error)
            error.__traceback__ = error.__cause__ = error.__context__ = None
        gc.collect()
        torch.cuda.empty_cache()
        return error

    def _at_exit(self) -> None:
        if os.getpid() != self._process or self.children is None:
            return
        if hasattr(sys, "last_value"):  # The program is exiting with an uncaught exception.
            self._end_children(has_failed=True)
        elif self.children.parent_has_failed:  # The program may have caught the error, or called sys.exit.
            self.children.wait()
            self.children.kill(_SECONDS_TO_CLEAN_UP)
            if self.children.failure and any(each.returncode != STATUS for each in self.children.processes):
                end_process(None)
        elif failure := self._end_children(has_failed=False):
            end_process(failure)
