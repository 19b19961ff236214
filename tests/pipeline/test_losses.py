"""The gradient is that of the whole batch's loss."""

import functools
import math
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from torch import nn

import dszero
from dszero.frontends.trainer.micro_batches import tracing
from tests.support.pipelines import (
    Stack,
    assert_trains_as_one_device,
    fit_as,
    loader_of,
    needs_a_device_a_rank,
    piped,
    trainer_of,
)
from tests.support.training import WIDTH, WORDS, assert_close, device

pytestmark = needs_a_device_a_rank


def uneven(labels):
    return labels.masked_fill(labels % 5 < 3, -100)


def masked_mean(logits, labels):
    counted = uneven(labels) >= 0
    return (F.cross_entropy(logits, labels, reduction="none") * counted).sum() / counted.sum()


def each_of(logits, labels):
    return F.cross_entropy(logits, uneven(labels), reduction="none")


LOSSES = {
    "mean of row sums": lambda logits, labels: (logits.square().sum(1) / (labels % 3 + 1)).mean() / 1000,
    "count as a number": lambda x, y: each_of(x, y).sum() / ((uneven(y) >= 0).sum().item() + 1e-8),
    "clamped count": lambda x, y: each_of(x, y).sum() / (uneven(y) >= 0).sum().clamp(min=1),
    "times a share": lambda logits, labels: 0.1 * (logits.square().sum() * (1 / logits.numel())),
    "without NaN": lambda logits, labels: F.cross_entropy(logits, uneven(labels)).nan_to_num(),
    "mean of the finite": lambda x, y: each_of(x, y).masked_fill(uneven(y) < 0, torch.nan).nanmean(),
    "ignored labels": lambda logits, labels: 2 * F.cross_entropy(logits, uneven(labels)),
    "class weights": lambda logits, y: F.cross_entropy(logits, y, torch.arange(len(logits[0])).to(logits) % 7 + 1),
    "masked mean": masked_mean,
    "selected rows": lambda logits, labels: F.cross_entropy(logits, labels, reduction="none")[labels % 5 > 2].mean(),
    "sums": lambda logits, labels: F.cross_entropy(logits, labels, reduction="sum") + 1e-3 * logits.square().sum(),
    "two means": lambda logits, labels: F.cross_entropy(logits, labels) + logits.logsumexp(-1).square().mean() / 10,
    "sum over rows": lambda logits, labels: F.cross_entropy(logits, labels, reduction="sum") / len(labels),
    "a root": lambda logits, labels: F.cross_entropy(logits, uneven(labels)).sqrt(),
    "bits": lambda logits, labels: logits.square().sum() / (logits.numel() * math.log(2)),
    "over a constant as large as a micro-batch": lambda logits, labels: logits.square().sum() / 500 / (two := 2) / two,
    "over a tensor": lambda logits, labels: logits.square().sum() / torch.tensor(500.0),
    "times the rows": lambda logits, labels: F.cross_entropy(logits, labels) * len(labels) / 8,
    "columns first": lambda logits, labels: logits.square().mean(0).sum() / 100,
    "selected logits": lambda x, y: F.cross_entropy(x[y % 5 > 2], y[y % 5 > 2]),
    "in place": lambda logits, labels: F.cross_entropy(logits, labels).mul_(2).add_(logits.square().mean()),
}


@contextmanager
def keeping(most):
    """At 200, the logits count as too large to keep, as a language model's do."""
    with mock.patch.object(tracing, "MOST_KEPT", most):
        yield


every_size = pytest.mark.parametrize("most", [tracing.MOST_KEPT, 200], ids=["small", "large"])


class WithLoss(Stack):
    def __init__(self, name):
        super().__init__()
        self.criterion = LOSSES[name]

    def loss(self, batch):
        loss = self.criterion(self(batch[0]), batch[1])
        self.log("as_a_number", (loss / 100).item())
        return loss

    def validation_step(self, batch, batch_idx):
        self.loss(batch)


@pytest.mark.ranks(2)
@every_size
@pytest.mark.parametrize("name", LOSSES)
def test_micro_batches_are_weighted_by_what_the_loss_counts(name, most):
    flags = {"max_epochs": 1, "validate": True, "accumulate_grad_batches": 2}
    with keeping(most):
        assert_trains_as_one_device(piped(micro_batches=7), lambda: WithLoss(name), **flags)


class Coinciding(Stack):
    """With 4 micro-batches of 3 rows, each 3 here looks like a number of rows, and each 12 like the batch's."""

    three = 3

    def __init__(self):
        super().__init__()
        self.average, self.steps = torchmetrics.MeanMetric(), torchmetrics.SumMetric()

    def training_step(self, batch, batch_idx):
        self.log("before", float(self.three))
        logits, labels = self(batch[0]), batch[1]
        total, loss = F.cross_entropy(logits, labels, reduction="sum"), F.cross_entropy(logits, uneven(labels))
        numbers = {"float": 3.0, "int": 3, "batch": 12, "rows": len(labels), "tokens": logits.numel()}
        numbers |= {"share": 1 / len(labels), "times": loss.item() * self.three, "over": total / self.three}
        numbers |= {"tensor": torch.tensor(len(labels)), "perplexity": loss.exp() / 1000, "spread": logits.std()}
        numbers |= {"norm": logits.norm() / 100, "classes": labels.remainder(5).unique().numel()}
        self.log_dict({name: value * 1.0 for name, value in numbers.items()})
        self.log("batches", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
        self.log("weighed", total / 10, on_step=False, on_epoch=True, batch_size=3 + batch_idx)
        self.log("average", self.average(loss))
        self.steps.update(1)
        return {"loss": loss * self.three, "numbers": numbers, "names": ["a", "b", "c"], "rows": labels.tolist()}

    def on_train_batch_end(self, outputs, *_):
        self.seen = [*getattr(self, "seen", ()), (outputs["numbers"], dict(self.trainer.callback_metrics))]
        self.lists = outputs["names"], outputs["rows"]


@pytest.mark.ranks(2)
@every_size
def test_no_number_is_read_by_its_value(most):
    with keeping(most):
        actual, expected = assert_trains_as_one_device(piped(micro_batches=4), Coinciding, max_epochs=1)
    assert actual.trainer.callback_metrics["float"] == 3
    torch.testing.assert_close(actual.seen, expected.seen, atol=1e-5, rtol=1e-6)
    models = [model.to(device()) for model in (actual, expected)]  # NCCL syncs a metric only on its GPU.
    assert_close(*([model.average.compute(), model.steps.compute()] for model in models))
    assert actual.lists == expected.lists


class LearnedWeights(Stack):
    """Two weights enter the loss past every mean over the batch."""

    def __init__(self):
        super().__init__()
        self.log_variance = nn.Parameter(torch.tensor(0.3))

    def pipeline_layers(self):
        return [self.embed, *self.blocks, [self.head, self.log_variance]]

    def loss(self, batch):
        loss = F.cross_entropy(self(batch[0]), uneven(batch[1]))
        return loss * (-self.log_variance).exp() + self.log_variance + 0.01 * self.head.weight.square().sum()


class Criterion(nn.Linear):
    def forward(self, x, labels):
        return F.cross_entropy(super().forward(x), uneven(labels), reduction="sum") / len(labels)


class LossInLayer(Stack):
    def __init__(self):
        super().__init__()
        self.head = Criterion(WIDTH, WORDS)

    def loss(self, batch):
        return self.head(functools.reduce(lambda x, block: block(x), self.blocks, self.embed(batch[0])), batch[1])


class SequenceFirst(Stack):
    """It has as many positions as a micro-batch has rows."""

    def loss(self, batch):
        tokens, labels = (torch.stack([each, each // 2, each // 3]) for each in batch)
        logits, counted = self(tokens), (labels.flatten() % 3 > 0)
        self.log("rows", float(logits.shape[1]))
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        self.log("loss", loss := (losses * counted).sum() / counted.sum())
        return loss


@pytest.mark.ranks(2)
@every_size
@pytest.mark.parametrize("make", [LearnedWeights, LossInLayer, SequenceFirst])
def test_where_the_loss_is_made(make, most):
    with keeping(most):
        assert_trains_as_one_device(piped(micro_batches=4), make, max_epochs=1, validate=True)


@pytest.mark.ranks(2)
@every_size
@pytest.mark.parametrize("source", ["torch", "numpy", "permutation"])
def test_the_logged_loss_is_of_the_noise_that_the_model_saw(source, most):
    class Denoising(Stack):
        def validation_step(self, batch, batch_idx):
            shape = len(batch[0]), WIDTH
            noise = {
                "torch": lambda: torch.randn(shape, device=self.device),
                "numpy": lambda: torch.from_numpy(np.random.default_rng().normal(size=shape)).to(self.device).float(),
                "permutation": lambda: batch[0][torch.randperm(shape[0])].view(-1, 1).expand(shape).float(),
            }[source]()
            self.blocks[0](self.embed(batch[0]))
            self.log("error", F.mse_loss(self.head(self.blocks[1](noise)), noise))

    model = Denoising()
    model.blocks, model.head = nn.ModuleList(nn.Identity() for _ in range(2)), nn.Identity()
    with keeping(most):
        (result,) = trainer_of(piped(micro_batches=4, partition=[1])).validate(model, loader_of(piped()), verbose=False)
    assert result["error"] == 0


@pytest.mark.ranks(2)
def test_a_result_that_needs_all_of_a_large_tensor():
    class Median(Stack):
        def loss(self, batch):
            self.log("median", (logits := self(batch[0])).median())
            return F.cross_entropy(logits, batch[1])

    class Declared(Median):
        def pipeline_weight(self, batch):
            return len(batch[0])

    expected, _ = assert_trains_as_one_device(piped(), Median, max_epochs=1)
    with keeping(200):
        with pytest.raises(dszero.PipelineError, match="`median` over a tensor that is too large to keep"):
            fit_as(piped(), Median())
        with pytest.warns(match="pipeline_weight combines") if dist.get_rank() else nullcontext():
            assert_close(fit_as(piped(), Declared(), max_epochs=1), expected)


@pytest.mark.ranks(2)
def test_the_user_may_supply_the_weight():
    class Weighted(Stack):
        def loss(self, batch):
            shares = (batch[1] % 4 + 1).float()
            return F.cross_entropy(self(batch[0]), batch[1], reduction="none") @ (shares / shares.sum())

        def pipeline_weight(self, batch):
            return (batch[1] % 4 + 1).sum()

    assert_trains_as_one_device(piped(), Weighted, max_epochs=1, validate=True)


@pytest.mark.ranks(2)
def test_the_user_may_say_that_the_losses_add_up():
    class Summing(Stack):
        def loss(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1], reduction="sum") / self.head.out_features * 100

        def pipeline_weight(self, batch):
            return "sum"

    assert_trains_as_one_device(piped(), Summing, max_epochs=1, validate=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("positions", [3, 6, 7])
def test_a_layers_result_without_rows_may_have_any_length(positions):
    class Positioned(Stack):
        def __init__(self):
            super().__init__()
            self.positions = nn.Embedding(positions, WORDS)

        def pipeline_layers(self):
            return [self.embed, *self.blocks, [self.positions, self.head]]

        def loss(self, batch):
            features = self.embed(batch[0])
            for block in self.blocks:
                features = block(features)
            table = self.positions(torch.arange(positions, device=self.device))
            self.log("table", table.sum())
            return (self.head(features)[:, None] + table).square().mean()

    assert_trains_as_one_device(piped(micro_batches=4), Positioned, max_epochs=1)
