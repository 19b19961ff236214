"""What a pipeline cannot run right raises on every rank, and leaves the weights as they were."""

import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dszero
from tests.pipeline.test_losses import uneven
from tests.pipeline.test_parity import WithBatchNorm
from tests.support.pipelines import Block, Chain, Stack, fit_as, loader_of, needs_a_device_a_rank, piped, trainer_of
from tests.support.training import DDP, Net, assert_close

pytestmark = needs_a_device_a_rank


def stack(block=Block, **methods):
    return lambda: type("Stack", (Stack,), methods)(block)


def with_skip(self, tokens):
    first = x = self.embed(tokens)
    for block in self.blocks:
        x = block(x)
    return self.head(x + first.detach())


def reentrant(self, tokens):
    x = self.embed(tokens)
    for block in self.blocks:
        x = checkpoint(block, x, use_reentrant=True)
    return self.head(x)


class Routing(Block):
    """Hands out an auxiliary loss by the way that the class names."""

    collected = []  # noqa: RUF012

    def forward(self, x):
        self.aux = x.square().mean()
        return super().forward(x)


class Collecting(Block):
    def forward(self, x):
        Routing.collected.append(x.square().mean())
        return super().forward(x)


def collecting_loss(self, batch):
    Routing.collected.clear()
    return Net.loss(self, batch) + sum(Routing.collected)


def keeping(self, batch):
    self.history = getattr(self, "history", [])
    loss = Net.loss(self, batch)
    self.history.append(loss.detach())
    return loss


def criterion(function):
    return stack(loss=lambda self, batch: function(self(batch[0]), batch[1]))


CASES = {
    "Add pipeline_layers": Net,
    "No layer of the pipeline has head.weight, head.bias": stack(pipeline_layers=lambda m: [m.embed, *m.blocks]),
    "Linear that is no submodule": stack(pipeline_layers=lambda m: [m.embed, m.blocks, m.head, nn.Linear(1, 1)]),
    "the last layer is number 2": stack(pipeline_layers=lambda m: [m.embed, m.blocks, m.head]),
    "more than the module's 1 layers": stack(pipeline_layers=lambda m: [[m.embed, m.blocks, m.head]]),
    "calls embed before any layer of stage 0": stack(pipeline_layers=lambda m: [*m.blocks, m.head, m.embed]),
    "calls blocks.3 after blocks.2": stack(
        pipeline_layers=lambda m: [m.embed, *m.blocks[:2], *m.blocks[:1:-1], m.head]
    ),
    "may call the model only once": stack(loss=lambda self, batch: Net.loss(self, batch) + Net.loss(self, batch)),
    "A value from embed is passed to head": stack(forward=with_skip),
    "A value from the weight embed.weight is": stack(loss=lambda m, b: Net.loss(m, b) + m.embed.weight.square().mean()),
    "A value from blocks.0.aux is returned": stack(
        Routing, loss=lambda m, batch: Net.loss(m, batch) + sum(getattr(block, "aux", 0) for block in m.blocks)
    ),
    "blocks.0 keeps a scalar with a gradient": stack(Collecting, loss=collecting_loss),
    "changes self.history after it has called the model": stack(loss=keeping),
    "inside a checkpoint": stack(forward=reentrant),
    "blocks.0.1, blocks.1.1": WithBatchNorm,
    "needs automatic optimization": stack(automatic_optimization=False),
    "Stack.backward would not run": stack(backward=lambda self, loss: loss.backward()),
    "Move the call to a hook": stack(loss=lambda m, batch: Net.loss(m, batch) + dszero.tensors.norm(m, "weight")),
    "is neither a mean": criterion(lambda logits, labels: torch.norm(logits)),
    "nor a function of such": criterion(lambda x, y: F.cross_entropy(x @ x.T, torch.arange(len(y), device=y.device))),
    "The loss is neither": criterion(lambda x, y: (F.cross_entropy(x, y, reduction="none") / len(y)).sum()),
    "Add pipeline_weight": criterion(lambda x, y: torch.stack(list(map(F.cross_entropy, x, y))).mean()),
    "or is not linear in them": criterion(lambda x, y: F.cross_entropy(x, y).sqrt() + x.square().mean()),
    "adds a sum to a mean": criterion(lambda logits, labels: F.cross_entropy(logits, labels) + logits.sum()),
    "adds means over different counts": criterion(lambda x, y: F.cross_entropy(x, uneven(y)) + x.square().mean()),
    "pipeline_weight returned -1": stack(pipeline_weight=lambda self, batch: -1),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("message", CASES)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_module_that_a_pipeline_cannot_train(message):
    model = CASES[message]()
    with pytest.raises(dszero.ConfigError, match=re.escape(message)):
        fit_as(piped(partition=[3]), model)
    assert_close(dict(model.named_parameters()), dict(CASES[message]().named_parameters()), 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layer", ["embed", "head"])
def test_any_error_of_one_stage_reaches_the_other(layer):
    model = Stack()
    model.get_submodule(layer).forward = lambda _: 1 / 0
    is_own = dist.get_rank() == (layer == "head")
    with pytest.raises(ZeroDivisionError if is_own else dszero.DSZeroError, match="division by zero"):
        fit_as(piped(), model)


@pytest.mark.ranks(4)
def test_a_failure_in_one_replica_reaches_the_other():
    class Sometimes(Stack):
        def forward(self, tokens):
            return with_skip(self, tokens) if dist.get_rank() % 2 and self.global_step else super().forward(tokens)

    with pytest.raises(dszero.PipelineError, match="A value from embed"):
        fit_as(piped(), model := Sometimes())
    assert model.global_step == 1


@pytest.mark.ranks(2)
def test_settings_and_loaders_that_do_not_fit():
    with pytest.raises(
        dszero.ConfigError, match=r"does not divide the job's 2 ranks. Use 3 ranks, or pipeline.stages=2"
    ):
        trainer_of(piped(3)).fit(Chain(), loader_of(piped()))
    with pytest.raises(dszero.ConfigError, match="must split the data over 1 data-parallel rank"):
        trainer_of(piped()).fit(Chain(), loader_of(DDP))
    with pytest.raises(dszero.ConfigError, match="must split the data over 1 data-parallel rank"):
        trainer_of(piped()).test(Chain(), loader_of(DDP))
    with pytest.raises(dszero.ConfigError, match="micro_batches=13 is more than the loader's batch_size=12"):
        fit_as(piped(micro_batches=13), Chain())
    with pytest.raises(dszero.PipelineError, match="its tensors have 3, 12 rows"):
        fit_as(piped(), Chain(), collate_fn=lambda rows: (*torch.utils.data.default_collate(rows), torch.ones(3)))
