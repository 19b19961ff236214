"""What the benchmark measures of Muon and AdamW, on each rank."""

import functools
import itertools
import statistics

import torch

from dszero.recipes import GPT, MuonWithAdamW
from tests.benchmarks.measures import SIZES, now, on_gpu
from tests.support.optimizers import held_bytes
from tests.support.training import DDP, fit, hooks

TURNS, WARM_UP = 3, 2


def costs(size, stage, name):
    """The median seconds of a step and this rank's bytes of state, first under dszero and then under DDP."""
    steps, (rows, length) = (30, (8, 1024)) if on_gpu() else (8 if size == "12M" else 4, (2, 128))
    times, held = {stage: [], DDP: []}, {}
    for _, strategy in itertools.product(range(TURNS if size == "12M" else 1), times):
        ends, model = [], GPT(**SIZES[size], context=length)
        if name == "Muon":
            model.make_optimizer = functools.partial(MuonWithAdamW)
        flags = {"max_epochs": 1, "limit_val_batches": 0, "precision": "bf16-mixed" if on_gpu() else None}
        clock = hooks(on_train_batch_end=lambda *_, ends=ends: ends.append(now()))
        fit(strategy, model, data=torch.randint(256, (steps, rows, length + 1)), callbacks=[clock], **flags)
        times[strategy] += [later - earlier for earlier, later in itertools.pairwise(ends[WARM_UP - 1 :])]
        held[strategy] = held_bytes(model.trainer.optimizers[0])
    return [(statistics.median(times[strategy]), held[strategy]) for strategy in times]
