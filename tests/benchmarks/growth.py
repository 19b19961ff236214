"""How dszero's cost grows with the model and with the length of the run, on each rank."""

import gc
import itertools
import statistics

import lightning as L
import torch
from torch import nn

from tests.benchmarks.measures import memory, now
from tests.support.training import ALONE, fit, hooks

BASE, WIDE, DEEP = (20, 384), (20, 1214), (200, 384)
"""Layers and width."""


class Tower(L.LightningModule):
    def __init__(self, layers, width):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
        for layer in self.layers:
            nn.init.eye_(layer.weight)  # Else the gradients fade into denormal numbers, which are slow.

    def training_step(self, batch):
        return (self.layers(batch) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-5)


class Idle(Tower):
    def configure_optimizers(self):
        return torch.optim.SGD([self.layers[0].bias], lr=0)


def costs(shape, stage):
    """The seconds until the first step, and those that a step takes beyond its forward and backward."""

    def timed(model, layout):
        marks = []
        clock = hooks(on_train_batch_start=lambda *_: marks.append(now()))
        start = now()
        fit(layout, model, data=torch.randn(9, 4, shape[1]), max_epochs=1, callbacks=[clock])
        return marks[0] - start, statistics.median(later - earlier for earlier, later in itertools.pairwise(marks[1:]))

    start_up, step = timed(Tower(*shape), stage)
    return start_up, step - timed(Idle(*shape), ALONE)[1]


def growth(stage, steps=2000, warm_up=100):
    """The process's memory after a long run over that near its start."""
    sizes = []

    def look(trainer, *_):
        if trainer.global_step in (warm_up, warm_up + steps):
            gc.collect()
            sizes.append(memory())

    data = torch.randn(1, 4, 320).expand(warm_up + steps, -1, -1)
    fit(stage, Tower(2, 320), data=data, max_epochs=1, callbacks=[hooks(on_train_batch_end=look)])
    return sizes[1] / sizes[0]
