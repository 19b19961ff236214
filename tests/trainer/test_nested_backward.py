"""Steps that run more than one backward: under `no_sync`, inside a tensor hook, or in a reentrant checkpoint."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from dszero.runner.runner import Runner
from dszero.utils.patching import replaced
from tests.support.training import ALONE, DDP, Net, assert_close, assert_trains_as, every_stage, fit

pytestmark = [pytest.mark.ranks]


def settings_of(stage, bucket):
    zero = {"reduce_bucket_size": bucket} | ({"stage3_param_persistence_threshold": 0} if stage == 3 else {})
    return {"deepspeed": {"zero_optimization": zero}} if stage else None


class Chunking(Net):
    def __init__(self, way):
        super().__init__()
        self.way, self.automatic_optimization = way, False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        with self.trainer.model.no_sync() if self.trainer.world_size > 1 else nullcontext():
            loss = self.loss([batch[0], batch[0]])
            loss.backward() if self.way == "plain" else self.manual_backward(loss)
        self.manual_backward(self.loss(batch))
        optimizer.step()


@every_stage
@pytest.mark.parametrize("way", ["plain", "manual_backward"])
@pytest.mark.parametrize("fits", [True, False])
def test_no_sync(stage, way, fits):
    with replaced(Runner, "_fits", lambda runner, _: fits or runner.config is not None):
        assert_trains_as(ALONE, stage, lambda: Chunking(way), settings_of(stage, 3000))


class NeverSyncing(Chunking):
    def training_step(self, batch, batch_idx):
        self.zero_grad()
        with self.trainer.model.no_sync() if self.trainer.world_size > 1 else nullcontext():
            self.manual_backward(self.loss(batch))
        self.optimizers().step()


@every_stage
def test_a_step_averages_what_no_sync_has_left(stage):
    assert_trains_as(ALONE, stage, lambda: NeverSyncing(None), settings_of(stage, 3000))


class Resizing(Chunking):
    def on_train_epoch_start(self):
        self.frozen.bias.data = torch.zeros([(53,), (1, 53)][self.current_epoch], device=self.device)
        with self.no_sync() if self.trainer.world_size > 1 else nullcontext():
            pass


def test_no_sync_between_a_resize_and_the_next_step():
    actual, expected = (fit(stage, Resizing("plain")) for stage in (3, ALONE))
    assert_close(actual, expected)


class SharpnessAware(Chunking):
    """Each rank climbs along its own gradient, and the step follows the mean gradient from there."""

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        with self.trainer.model.no_sync():
            self.loss(batch).backward()
        params = [param for param in self.parameters() if param.grad is not None]
        with torch.no_grad():
            earlier = [param.data.clone() for param in params]
            norm = torch.stack([param.grad.norm() for param in params]).norm()
            for param in params:
                param.add_(0.5 * param.grad / norm)
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        for param, value in zip(params, earlier, strict=True):
            param.data = value
        optimizer.step()
        optimizer.zero_grad()


@every_stage
def test_inside_no_sync_a_gradient_is_the_ranks_own(stage):
    assert_trains_as(DDP, stage, lambda: SharpnessAware(None), settings_of(stage, 3000))


class Caching(Net):
    """Gradient caching: embeds without a graph, and runs each chunk again once the gradient of its output is known."""

    def encode(self, tokens):
        return self.back(torch.tanh(self.hidden(self.embed(tokens))))

    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            features = self.encode(batch[0])

        def replay(gradient):
            with torch.enable_grad():
                for tokens, part in zip(batch[0].chunk(3), gradient.chunk(3), strict=True):
                    (self.encode(tokens) * part).sum().backward()

        features.requires_grad_().register_hook(replay)
        return F.cross_entropy(self.head(features), batch[1])


class Reentrant(Net):
    def training_step(self, batch, batch_idx):
        features = self.embed(batch[0])
        for _ in range(2):
            features = checkpoint(lambda x: self.back(torch.tanh(self.hidden(x))), features, use_reentrant=True)
        return self.loss(batch) + features.square().mean()


@every_stage
@pytest.mark.parametrize("bucket", [3000, 10**6])
@pytest.mark.parametrize("kind", [Caching, Reentrant])
def test_a_weight_gets_several_gradients_in_one_backward(stage, kind, bucket):
    assert_trains_as(ALONE, stage, kind, settings_of(stage, bucket), accumulate_grad_batches=2, batches=4)
