"""Models for pipelines, and runs of them that see the same global batches as one device does."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from tests.support import oracles
from tests.support.training import ALONE, GLOBAL_BATCH, WIDTH, WORDS, Net, assert_close, dataset, trainer_for

needs_a_device_a_rank = pytest.mark.skipif(
    0 < torch.cuda.device_count() < 4, reason="gloo cannot send between ranks that share a GPU"
)


class Chain(Net):
    """The embedding is tied from the first layer to the last, and the temperature is used outside any module."""

    def pipeline_layers(self):
        return [self.embed, [self.hidden, self.norm], self.frozen, self.back, [self.head, self.temperature]]


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.up, self.down, self.dropout = nn.Linear(WIDTH, 37), nn.Linear(37, WIDTH), dropout

    def forward(self, x):
        return x + self.down(F.dropout(torch.tanh(self.up(x)), self.dropout, self.training))


class Stack(Net):
    """Six layers, for a subclass to wire in its own way."""

    def __init__(self, block=Block):
        L.LightningModule.__init__(self)
        torch.manual_seed(0)
        self.embed, self.blocks = nn.Embedding(WORDS, WIDTH), nn.ModuleList(block() for _ in range(4))
        self.head = nn.Linear(WIDTH, WORDS)

    def pipeline_layers(self):
        return [self.embed, *self.blocks, self.head]

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def piped(stages=2, stage=None, **pipeline):
    """In the place of a stage."""
    return stage, {"stages": stages, **pipeline}


def trainer_of(layout, settings=None, **flags):
    if not isinstance(layout, tuple):
        return trainer_for(layout, settings, **flags)
    return trainer_for(layout[0], {"pipeline": layout[1], **(settings or {})}, **flags)


def loader_of(layout, data=None, **options):
    """By default the last of three batches is ragged."""
    data = dataset(2 * GLOBAL_BATCH + 8) if data is None else data
    stages = layout[1]["stages"] if isinstance(layout, tuple) else 1
    replicas = 1 if layout == ALONE else dist.get_world_size() // stages
    sampler = DistributedSampler(data, replicas, dist.get_rank() % replicas, shuffle=False)
    return DataLoader(data, GLOBAL_BATCH // replicas, sampler=sampler, **options)


def fit_as(layout, model, settings=None, data=None, collate_fn=None, validate=False, ckpt_path=None, **flags):
    loaders = [loader_of(layout, data, collate_fn=collate_fn) for _ in range(1 + validate)]
    trainer_of(layout, settings, **flags).fit(model, *loaders, ckpt_path=ckpt_path)
    return model


def assert_trains_as_one_device(layout, make=Chain, settings=None, callbacks=list, **flags):
    recipe = make, callbacks, *flags.items()
    expected = oracles.once(lambda: fit_as(ALONE, make(), callbacks=callbacks(), **flags), "pipeline", *recipe)
    actual = fit_as(layout, make(), settings, callbacks=callbacks(), **flags)
    start = make()
    start.configure_model()
    assert max((value - start.state_dict()[name]).abs().max() for name, value in expected.state_dict().items()) > 1e-3
    assert_close(actual, expected)
    assert actual.trainer.global_step == expected.trainer.global_step
    assert_close(actual.trainer.callback_metrics, expected.trainer.callback_metrics)
    return actual, expected
