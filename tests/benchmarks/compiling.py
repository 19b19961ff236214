"""What the benchmark measures of compiled training, on each rank."""

import itertools
import statistics

import torch

from dszero.recipes import GPT
from tests.benchmarks.measures import SIZES, now, on_gpu
from tests.support.training import fit, hooks

METHODS, TURNS, WARM_UP = ("none", "torch", "deepcompile"), 3, 2


def step_times(size, stage):
    """For each method, the median seconds of a step, and the seconds that its first run compiled for."""
    steps, (rows, length) = (30, (8, 1024)) if on_gpu() else (8 if size == "12M" else 4, (2, 128))
    times, compiling = {method: [] for method in METHODS}, {}
    for _, method in itertools.product(range(TURNS), METHODS):
        ends, model = [], GPT(**SIZES[size], context=length)
        flags = {"max_epochs": 1, "limit_val_batches": 0, "precision": "bf16-mixed" if on_gpu() else None}
        clock = hooks(on_train_batch_end=lambda *_, ends=ends: ends.append(now()))
        data = torch.randint(256, (steps, rows, length + 1))
        fit(stage, model, {"compile": {"method": method}}, data=data, callbacks=[clock], **flags)
        times[method] += [later - earlier for earlier, later in itertools.pairwise(ends[WARM_UP - 1 :])]
        compiling.setdefault(method, model.trainer.strategy.compile_report.get("seconds"))
    return {method: (statistics.median(times[method]), compiling[method]) for method in METHODS}
