"""A model with the traits that sharding gets wrong, its data, and Trainers that differ only in their strategy."""

import logging
from contextlib import contextmanager

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning_utilities.core import rank_zero
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import dszero
from tests.support import oracles
from tests.support.ranks import devices

DDP, ALONE = "ddp", "alone"
"""The oracles, in the place of a stage. Each rank runs `ALONE` by itself, on the global batches."""
GLOBAL_BATCH, WORDS, WIDTH = 12, 1009, 101
QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}

every_stage = pytest.mark.parametrize("stage", [0, 1, 2, 3])
sharded_stages = pytest.mark.parametrize("stage", [1, 2, 3])
both_formats = pytest.mark.parametrize("format", ["full", "sharded"])


class Net(L.LightningModule):
    """Sizes are odd, and the tied embedding is too large for stage 3 to keep whole."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.hidden = nn.Linear(WIDTH, 53)
        self.norm = nn.LayerNorm(53)
        self.frozen = nn.Linear(53, 53).requires_grad_(False)
        self.back = nn.Linear(53, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight
        self.temperature = nn.Parameter(torch.tensor(0.5))
        nn.init.normal_(self.embed.weight, std=0.3)

    def forward(self, tokens):
        features = self.frozen(torch.tanh(self.norm(self.hidden(self.embed(tokens)))))
        return self.head(self.back(features)) * self.temperature

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]).float(), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch), sync_dist=True)

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def groups(self):
        params = [param for param in self.parameters() if param.requires_grad]
        return [
            {"params": [param for param in params if param.ndim > 1], "weight_decay": 0.05},
            {"params": [param for param in params if param.ndim <= 1], "weight_decay": 0.0, "lr": 0.02},
        ]

    def configure_optimizers(self):
        # The large eps makes the update follow the gradient's scale, which Adam otherwise hides.
        return torch.optim.AdamW(self.groups(), lr=0.01, eps=1e-2)


def dataset(samples):
    tokens = torch.randint(WORDS, (samples,), generator=torch.Generator().manual_seed(1))
    return TensorDataset(tokens, (tokens * 7 + 1) % WORDS)


def loader(stage, batches=3):
    """The same global batches on any number of ranks."""
    data = dataset(batches * GLOBAL_BATCH)
    if stage == ALONE:
        return DataLoader(data, GLOBAL_BATCH)
    return DataLoader(data, GLOBAL_BATCH // dist.get_world_size(), sampler=DistributedSampler(data, shuffle=False))


def device():
    return devices(dist.get_world_size())[dist.get_rank()]


def trainer_for(stage, settings=None, **flags):
    count = dist.get_world_size()
    if stage == ALONE:
        strategy = SingleDeviceStrategy(device())
    elif stage == DDP:
        strategy = DDPStrategy(parallel_devices=devices(count), find_unused_parameters=True)
    else:
        strategy = dszero.DSZeroStrategy(stage=stage, parallel_devices=devices(count), **(settings or {}))
    saves = any(isinstance(each, L.pytorch.callbacks.Checkpoint) for each in flags.get("callbacks", ()))
    defaults = {**QUIET, "max_epochs": 2, "enable_checkpointing": saves}
    # The strategy's own devices count. Lightning would refuse `devices=2` where two ranks share one GPU.
    return L.Trainer(strategy=strategy, devices=1, **{**defaults, **flags})


def fit(stage, model=None, settings=None, *, batches=3, validate=False, ckpt_path=None, data=None, **flags):
    if model is None and stage in (DDP, ALONE):
        options = {"batches": batches, "validate": validate, "ckpt_path": ckpt_path, "data": data, **flags}
        return oracles.once(lambda: fit(stage, Net(), **options), "fit", stage, *options.items())
    model = Net() if model is None else model
    trainer = trainer_for(stage, settings, **flags)
    trainer.fit(
        model,
        loader(stage, batches) if data is None else data,
        loader(stage, 2) if validate else None,
        ckpt_path=ckpt_path,
    )
    return model


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = (each.state_dict() if isinstance(each, nn.Module) else each for each in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, check_device=False)


def assert_trains_as(oracle, stage, make=Net, settings=None, callbacks=list, **flags):
    """Fit a model under each strategy. Returns both, once their weights are seen to have moved, and alike."""
    recipe = oracle, make, callbacks, *flags.items()
    expected = oracles.once(lambda: fit(oracle, make(), callbacks=callbacks(), **flags), "trains as", *recipe)
    actual = fit(stage, make(), settings, callbacks=callbacks(), **flags)
    start = make().state_dict()
    assert max((value - start[name]).abs().max() for name, value in expected.state_dict().items()) > 1e-3
    assert_close(actual, expected)
    assert actual.trainer.global_step == expected.trainer.global_step
    return actual, expected


@contextmanager
def lightning_log():
    """The lines that Lightning's logger prints on this rank."""
    lines, logger, handler = [], rank_zero.log, logging.Handler()  # That of the Lightning package imported last.
    handler.emit = lambda record: lines.append(record.getMessage())
    handlers, level, logger.handlers = logger.handlers, logger.level, [handler]
    logger.setLevel(logging.INFO)
    try:
        yield lines
    finally:
        logger.handlers = handlers
        logger.setLevel(level)


class Recorder(L.pytorch.loggers.Logger):
    """Keeps the values that are logged under each name."""

    name, version = "recorder", 0

    def __init__(self):
        super().__init__()
        self.values = {}

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.values.setdefault(name, []).append(float(value))


def hooks(**functions):
    """A callback that does not ask for whole gradients."""
    callback = L.pytorch.callbacks.LambdaCallback(**functions)
    callback.needs_whole_gradients = False
    return callback
