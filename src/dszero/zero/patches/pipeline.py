"""Patches of DeepSpeed's pipeline engine. Importing this module imports DeepSpeed."""

import contextlib
import io
from typing import Any

import deepspeed
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.pipe import p2p
from deepspeed.runtime.pipe.engine import PipelineEngine

from dszero.distributed.ranks import group_of
from dszero.utils.patching import Changes, replaced
from dszero.zero.patches.registry import patch


class ExternallySteppedPipelineEngine(PipelineEngine):
    """`PipelineEngine` reduces and steps only inside `train_batch`. Here the training loop decides when."""

    is_gradient_accumulation_boundary = DeepSpeedEngine.is_gradient_accumulation_boundary
    step = DeepSpeedEngine.step

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.enable_backward_allreduce = self.is_data_parallel or self.zero_optimization()


@patch
def own_pipeline_engine() -> Changes:
    """`initialize` takes no engine class, and each pipeline creates new process groups without the job's timeout."""
    yield replaced(deepspeed, "PipelineEngine", ExternallySteppedPipelineEngine)
    yield replaced(deepspeed.comm, "new_group", lambda ranks: group_of(ranks))
    yield contextlib.redirect_stdout(io.StringIO())


@patch
def own_pipeline_grid() -> Changes:
    """A pipeline leaves its process grid in a global, where the next engine finds it."""
    yield replaced(p2p, "_grid", None)
