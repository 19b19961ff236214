"""What the benchmark measures of Muon and AdamW, on each rank."""

import functools
import itertools
import statistics

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy

from dszero.recipes import GPT, MuonWithAdamW
from tests.benchmarks.measures import SIZES, now, on_gpu
from tests.support.optimizers import held_bytes
from tests.support.ranks import devices
from tests.support.training import DDP, QUIET, hooks, trainer_for

WARM_UP = 2


def costs(size, stage, name):
    """Each turn's median step under dszero over that under DDP, and this rank's bytes of state under each.

    The turns are short, since a shared machine's speed drifts within a minute.
    """
    ratios = []
    for turn in range(10 if size == "12M" else 3):
        runs = {strategy: _run(strategy, size, name) for strategy in ((stage, DDP) if turn % 2 else (DDP, stage))}
        ratios.append(runs[stage][0] / runs[DDP][0])
    return ratios, runs[stage][1], runs[DDP][1]


def _run(strategy, size, name):
    steps, (rows, length) = (30, (8, 1024)) if on_gpu() else (7 if size == "12M" else 4, (2, 128))
    ends, model = [], GPT(**SIZES[size], context=length)
    if name == "Muon":
        model.make_optimizer = functools.partial(MuonWithAdamW)
    flags = {
        "max_epochs": 1,
        "limit_val_batches": 0,
        "precision": "bf16-mixed" if on_gpu() else None,
        "callbacks": [hooks(on_train_batch_end=lambda *_: ends.append(now()))],
    }
    if strategy == DDP:  # The tests' DDP looks for unused parameters, which costs it time.
        plain = DDPStrategy(parallel_devices=devices(dist.get_world_size()))
        trainer = L.Trainer(strategy=plain, devices=1, **{**QUIET, "enable_checkpointing": False, **flags})
    else:
        trainer = trainer_for(strategy, **flags)
    trainer.fit(model, torch.randint(256, (steps, rows, length + 1)))
    times = [later - earlier for earlier, later in itertools.pairwise(ends[WARM_UP - 1 :])]
    return statistics.median(times), held_bytes(trainer.optimizers[0])
