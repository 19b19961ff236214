"""Steps that use, edit or differentiate weights in ways that the engine does not expect."""

import copy
import io
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.utils.checkpoint import checkpoint

import dszero
from tests.support.training import (
    ALONE,
    DDP,
    WIDTH,
    Net,
    assert_close,
    assert_trains_as,
    every_stage,
    fit,
    hooks,
    sharded_stages,
)

pytestmark = [pytest.mark.ranks]
ALL_PARTITIONED = {"deepspeed": {"zero_optimization": {"stage3_param_persistence_threshold": 0}}}


class Recomputing(Net):
    def forward(self, tokens):
        features = checkpoint(lambda x: self.norm(self.hidden(x)), self.embed(tokens), use_reentrant=False)
        return self.head(self.back(features)) * self.temperature


class TwoForwards(Net):
    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            target = self(batch[1]).softmax(-1)
        return self.loss(batch) + nn.functional.cross_entropy(self(batch[0].flip(0)), target)


class TwoBackwards(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.optimizers().zero_grad()
        self.manual_backward(nn.functional.cross_entropy(logits, batch[1]), retain_graph=True)
        self.manual_backward(logits.square().mean())
        self.optimizers().step()


class GradientPenalty(Net):
    def training_step(self, batch, batch_idx):
        inputs = self.embed(batch[0])
        score = self.head(self.back(torch.tanh(self.hidden(inputs)))).square().mean()
        (slope,) = torch.autograd.grad(score, inputs, create_graph=True)
        return self.loss(batch) + 50 * slope.square().sum()


class ForeignWeight(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) + (self.embed.weight[batch[1]] @ self.hidden.weight.T).square().mean()


class WeightPenalty(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) + 0.01 * sum(param.square().sum() for param in self.parameters())


class GatheredPenalty(WeightPenalty):
    def training_step(self, batch, batch_idx):
        with dszero.gathered(self):
            return super().training_step(batch, batch_idx)


class EditsInTheForward(Net):
    def forward(self, tokens):
        with torch.no_grad():
            self.temperature.clamp_(max=0.45)
        self.embed.weight.data[:, ::7] = 0
        return super().forward(tokens)


class Teacher(Net):
    """Follows the student, in the step and after validation, through `parameters` and `state_dict`."""

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.student()).requires_grad_(False)

    def student(self):
        return nn.Sequential(self.embed, self.hidden)

    def training_step(self, batch, batch_idx):
        for follower, leader in zip(self.teacher.parameters(), self.student().parameters(), strict=True):
            follower.data = 0.7 * follower.data + 0.2 * leader.data
        return self.loss(batch) + nn.functional.mse_loss(self.student()(batch[0]), self.teacher(batch[0]))

    def on_train_epoch_end(self):
        self.embed.weight.data.clamp_(-0.4, 0.4)
        for follower, leader in zip(
            self.teacher.state_dict().values(), self.student().state_dict().values(), strict=True
        ):
            follower.lerp_(leader, 0.5)


class GradientSurgery(TwoBackwards):
    """Keeps the gradients of one backward over the next."""

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        kept = [(self.embed.weight, self.embed.weight.grad), (self.hidden.weight, self.hidden.weight.grad.detach())]
        self.zero_grad()
        self.manual_backward(self.loss(batch[::-1]))
        for param, gradient in kept:
            param.grad.add_(gradient, alpha=3)
        self.optimizers().step()


class OwnBackward(Net):
    def backward(self, loss):
        (2 * loss).backward()
        self.hidden.weight.grad.clamp_(min=0)


class BackwardToInputs(Net):
    def backward(self, loss):
        loss.backward(inputs=[self.embed.weight, self.back.weight])


class PartThenAll(TwoBackwards):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.optimizers().zero_grad()
        self.manual_backward(loss, retain_graph=True, inputs=list(self.back.parameters()))
        self.manual_backward(loss)
        self.optimizers().step()


class LateTeacher(Net):
    def on_train_start(self):
        with dszero.gathered(self):
            self.teacher = copy.deepcopy(self.hidden).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        features = self.embed(batch[0])
        return self.loss(batch) + (self.teacher(features) - self.hidden(features)).square().mean()


class Prior(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.full((WIDTH,), 0.5))

    def forward(self, features):
        return torch.distributions.Normal(features * self.weight, 1.0)


class OddParts(Net):
    """A submodule whose output hides its tensors, a `ParameterDict`, and a weight that is not contiguous."""

    def __init__(self):
        super().__init__()
        self.prior, self.named = Prior(), nn.ParameterDict({"mean": torch.zeros(WIDTH)})
        self.hidden.weight.data = self.hidden.weight.data.T.contiguous().T

    def training_step(self, batch, batch_idx):
        return self.loss(batch) - self.prior(self.embed(batch[0])).log_prob(self.named["mean"] + 1).mean()


class Rebinding(torch.optim.SGD):
    def step(self, closure=None):
        loss = closure and closure()
        for param in (param for group in self.param_groups for param in group["params"] if param.grad is not None):
            param.data = param.data - 0.1 * getattr(param, "rate", 1) * param.grad
        return loss


class OwnOptimizer(Net):
    def configure_optimizers(self):
        self.hidden.weight.rate = 3
        return Rebinding(self.parameters())


KINDS = [
    Recomputing, TwoForwards, TwoBackwards, GradientPenalty, ForeignWeight, WeightPenalty, GatheredPenalty,
    EditsInTheForward, Teacher, GradientSurgery, OwnBackward, OddParts, OwnOptimizer,
]  # fmt: skip


@pytest.mark.parametrize("kind", KINDS)
def test_equal_to_ddp_at_every_stage(kind):
    expected = fit(DDP, kind(), validate=True)
    for stage, settings in [(0, None), (1, None), (2, None), (3, None), (3, ALL_PARTITIONED)]:
        assert_close(fit(stage, kind(), settings, validate=True), expected)


class NewHead(Net):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            torch.manual_seed(self.global_rank if self.trainer.world_size > 1 else 0)
            self.back = nn.Linear(53, WIDTH).to(self.device)
            self.optimizers().add_param_group({"params": list(self.back.parameters())})


@every_stage
def test_a_layer_can_be_replaced_in_mid_run(stage):
    assert_trains_as(ALONE, stage, NewHead)


@every_stage
@pytest.mark.parametrize("kind", [BackwardToInputs, PartThenAll, LateTeacher])
def test_equal_to_one_device(kind, stage):
    assert_close(fit(stage, kind(), ALL_PARTITIONED if stage == 3 else None), fit(ALONE, kind()))


@pytest.mark.parametrize("stage", [1, 2])
def test_a_layer_can_be_pickled_in_mid_run(stage):
    def save(trainer, module):
        module.hidden.weight.rate = 3
        torch.save(module.hidden, file)

    file = io.BytesIO()
    model = fit(stage, callbacks=[hooks(on_train_end=save)])
    loaded = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=False)
    assert_close(loaded.state_dict(), model.hidden.state_dict())
    assert vars(loaded.weight) == {"rate": 3}


class Reentrant(Net):
    def forward(self, tokens):
        features = self.embed(tokens)
        for _ in range(2):
            features = checkpoint(lambda x: self.back(self.hidden(x)), features, use_reentrant=True)
        return self.head(features)


@every_stage
def test_a_weight_in_two_reentrant_checkpoints(stage):
    assert_trains_as(ALONE, stage, Reentrant)


class PastTheTrainer(TwoBackwards):
    clears = False

    def training_step(self, batch, batch_idx):
        self.loss(batch[::-1]).backward()
        if self.clears:
            self.zero_grad(set_to_none=batch_idx == 0)
            self.manual_backward(self.loss(batch))
        self.optimizers().step()
        self.zero_grad()


@every_stage
def test_a_backward_past_the_trainer_is_refused_unless_its_gradients_are_cleared(stage):
    with pytest.raises(dszero.ShardError, match="manual_backward"):
        fit(stage, PastTheTrainer())
    with mock.patch.object(PastTheTrainer, "clears", True):
        assert_trains_as(ALONE, stage, PastTheTrainer)


class WithoutVariables(LightningEnvironment):
    creates_processes_externally = True

    def local_rank(self):
        return dist.get_rank()


@sharded_stages
def test_a_launcher_such_as_slurm_need_not_set_local_rank(stage):
    expected = fit(DDP)
    with mock.patch.dict(os.environ):
        del os.environ["LOCAL_RANK"]
        assert_close(fit(stage, None, {"cluster_environment": WithoutVariables()}), expected)
        assert "LOCAL_RANK" not in os.environ
