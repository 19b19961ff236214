"""The ranks that this process has started, and what it must undo before it can start others."""

import atexit
import gc
import os
import sys
import traceback

import torch
import torch.distributed as dist

from dszero.engine import ranks
from dszero.errors import RankError
from dszero.trainer.launch.children import Children
from dszero.trainer.launch.failures import end_process
from dszero.trainer.launch.hydra_job import HydraJob

_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "LOCAL_RANK", "WORLD_SIZE", "OMP_NUM_THREADS")
_SECONDS_TO_CLEAN_UP = 5


class Job:
    """Lasts as long as the Hydra job or else the process, since the other ranks run the user's code to its end too."""

    current: "Job | None" = None

    def __init__(self) -> None:
        self.children: Children | None = None
        self._variables = {name: os.environ.get(name) for name in _VARIABLES}
        self._threads, self._process = torch.get_num_threads(), os.getpid()
        Job.current = self
        atexit.register(self._at_exit)
        if hydra := HydraJob.current():
            hydra.at_end(self._end)

    def _end_children(self, has_failed: bool) -> str | None:
        """Returns how a child failed, if that is news."""
        if self.children is None:
            return None
        if not has_failed:
            self.children.wait()
        self.children.kill(_SECONDS_TO_CLEAN_UP)
        return None if has_failed else self.children.failure

    def _end(self, error: BaseException | None) -> BaseException | None:
        atexit.unregister(self._at_exit)
        failure, Job.current = self._end_children(error is not None), None
        if dist.is_initialized():
            dist.destroy_process_group()
        ranks.forget_groups()
        for name, value in self._variables.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        torch.set_num_threads(self._threads)
        cause = error
        while cause is not None:  # The sweep keeps the error, whose frames would keep the model.
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        gc.collect()
        torch.cuda.empty_cache()
        return RankError(failure) if failure else error

    def _at_exit(self) -> None:
        if os.getpid() != self._process or self.children is None:
            return
        if hasattr(sys, "last_value"):  # The program ends with a traceback.
            self._end_children(has_failed=True)
        elif self.children.parent_has_failed:  # The program may have caught the error, or be leaving with a status.
            self.children.wait()
            self.children.kill(_SECONDS_TO_CLEAN_UP)
        elif failure := self._end_children(has_failed=False):
            end_process(failure)
