"""What users' own optimizers do, and what happens when `optimizer_sharding` is not true of them."""

from collections import defaultdict

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import optim

import dszero
from tests.optim.test_by_owner import BY_TENSOR
from tests.optim.test_libraries import maker
from tests.support.optimizers import Stack
from tests.support.training import (
    DDP,
    assert_close,
    assert_trains_as,
    fit,
    hooks,
    sharded_stages,
)
from tests.trainer.test_optimizers import Lookahead


class Unconditional(optim.Optimizer):
    """Steps all parameters, with zeros for a missing gradient, as many copies of Muon do."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            loss = closure()
        for param in self.param_groups[0]["params"]:
            if param.grad is None:
                param.grad = torch.zeros_like(param)
            momentum = self.state[param].setdefault("momentum", torch.zeros_like(param)).lerp_(param.grad, 0.5)
            param.mul_(0.99).sub_(0.05 * momentum / (momentum.norm() + 0.1))
        return loss


class SlowWeights(optim.Optimizer):
    """A Lookahead that copies the weights in its constructor, and keeps them in a dict of its own."""

    def __init__(self, params):
        self.inner = optim.AdamW(params, lr=0.01, eps=1e-2)
        self.param_groups, self.defaults, self.state = self.inner.param_groups, self.inner.defaults, defaultdict(dict)
        self.slow = {param: param.detach().clone() for param in self.param_groups[0]["params"]}
        self.count = 0

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "slow": list(self.slow.values())}

    def step(self, closure=None):
        loss = self.inner.step(closure)
        self.count += 1
        for param, slow in self.slow.items() if self.count % 2 == 0 else ():
            param.data.copy_(slow.lerp_(param.data, 0.5))
        return loss


def without_a_state_dict(params):
    return Lookahead(optim.AdamW(params, lr=0.01, eps=1e-2))


class ExtraGradient(optim.SGD):
    def step(self, closure):
        params = self.param_groups[0]["params"]
        closure()
        for param in (param for param in params if param.grad is not None):
            self.state[param]["start"] = param.data.clone()
            param.data.sub_(0.1 * param.grad / (param.grad.norm() + 0.1))
        loss = closure()
        for param in (param for param in params if param.grad is not None):
            param.data = self.state[param]["start"] - 0.1 * param.grad
        return loss


@pytest.mark.ranks
@sharded_stages
@pytest.mark.parametrize("build", [Unconditional, SlowWeights, ExtraGradient, without_a_state_dict])
def test_other_habits_of_per_tensor_optimizers(stage, build):
    def make():
        model = Stack(lambda model: build(model.parameters()))
        model.unused = torch.nn.Linear(3, 3)
        return model

    assert_trains_as(DDP, stage, make, BY_TENSOR)


class Coupled(optim.SGD):
    def step(self, closure):
        loss = closure()
        for group in self.param_groups:
            group["lr"] = 0.1 / (1 + sum(float(p.grad.norm()) for p in group["params"] if p.grad is not None))
        super().step()
        return loss


class ByPosition(optim.SGD):
    def step(self, closure):
        loss = super().step(closure)
        self.last = [None if p.grad is None else p.grad.clone() for p in self.param_groups[0]["params"]]
        return loss

    def state_dict(self):
        return {**super().state_dict(), "last": self.last}


class OnAllWeights(optim.SGD):
    def step(self, closure):
        loss = closure()
        self.param_groups[0]["lr"] = 1 / float(sum(p.detach().norm() for p in self.param_groups[0]["params"]))
        super().step()
        return loss


class FailingForOne(optim.SGD):
    def step(self, closure):
        closure()
        if self.param_groups[0]["params"][0].grad is not None:
            raise dszero.ShardError("no convergence")


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (Coupled, "'lr' of group 0 of Coupled differs between the ranks"),
        (ByPosition, r"state_dict\(\)\['last'\].* differs between the ranks"),
        (OnAllWeights, "a parameter that another rank owns is needed"),
        (FailingForOne, "no convergence"),
    ],
)
def test_a_step_that_cannot_go_by_owner_fails_on_every_rank(build, message):
    with pytest.raises(dszero.ShardError, match=message):
        fit(3, Stack(lambda model: build(model.parameters())), BY_TENSOR)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [("Prodigy", "tensor", "couples its tensors"), ("Muon", "elementwise", "needs whole tensors")],
)
def test_a_setting_that_is_known_to_be_wrong_is_refused(name, setting, message):
    with pytest.raises(dszero.ConfigError, match=message):
        fit(2, maker(name)(), {"optimizer_sharding": setting})


@pytest.mark.ranks
def test_an_option_that_couples_the_tensors_later_takes_effect():
    def couple(trainer, _):
        trainer.optimizers[0].pre_norm = trainer.current_epoch == 1

    assert_trains_as(DDP, 3, maker("LAMB"), None, lambda: [hooks(on_train_epoch_start=couple)], max_epochs=3)


class Chained(optim.Optimizer):
    """Has no state or groups of its own, and a state dict of lists."""

    def __init__(self, model):
        matrices, others = model.groups()
        self.parts = [optim.Adafactor([matrices]), optim.AdamW([others], lr=0.01, eps=1e-2)]
        self.defaults, self.state = {}, {}

    @property
    def param_groups(self):
        return [group for part in self.parts for group in part.param_groups]

    def zero_grad(self, set_to_none=True):
        for part in self.parts:
            part.zero_grad(set_to_none)

    def state_dict(self):
        states = [part.state_dict() for part in self.parts]
        return {key: [state[key] for state in states] for key in ("state", "param_groups")}

    def load_state_dict(self, saved):
        for part, state, groups in zip(self.parts, saved["state"], saved["param_groups"], strict=True):
            part.load_state_dict({"state": state, "param_groups": groups})

    def step(self, closure=None):
        loss = closure and closure()
        for part in self.parts:
            part.step()
        return loss


class StepsTheParts(Stack):
    def __init__(self, build):
        super().__init__(build)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        for part in self.trainer.optimizers[0].parts:
            part.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("sharding", ["auto", "tensor"])
def test_inner_optimizers_that_are_stepped_directly_get_the_masters(stage, sharding, tmp_path):
    """DDP has no masters, so in bf16 the oracle is the wrapper's own step."""
    settings, half = {"optimizer_sharding": sharding}, {"precision": "bf16-true"}
    assert_trains_as(DDP, stage, lambda: StepsTheParts(Chained), settings)
    fit(stage, Stack(Chained), settings, callbacks=[ModelCheckpoint(tmp_path, "saved")], max_epochs=1, **half)
    resumed = fit(stage, StepsTheParts(Chained), settings, ckpt_path=tmp_path / "saved.ckpt", **half)
    assert_close(resumed, fit(stage, Stack(Chained), **half))


class WithLayers(optim.SGD):
    """Refers to the model's layers and buffers by parameter, as K-FAC does, and keeps averages in a list."""

    def __init__(self, model):
        super().__init__(model.parameters(), lr=0.1)
        self.layer_of = {model.head.weight: model.head}
        self.scale_of = {model.head.weight: model.head.scale}
        self.averages = [torch.zeros_like(param) for param in model.parameters()]

    def step(self, closure):
        loss = closure()
        for param, average in zip(self.param_groups[0]["params"], self.averages, strict=True):
            if param.grad is not None:
                generator = self.state[param].setdefault("generator", torch.Generator().manual_seed(1))
                param.grad.copy_(average.lerp_(param.grad, 0.5)).mul_(float(torch.rand((), generator=generator)))
                if param in self.layer_of:
                    param.grad.mul_(self.scale_of[param] + self.layer_of[param].scale)
        super().step()
        return loss


class Counting(Stack):
    def __init__(self):
        super().__init__(WithLayers)
        self.head.register_buffer("scale", torch.ones(1))

    def on_train_batch_start(self, *_):
        self.head.scale *= 0.9


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sharding", ["auto", "tensor"])
def test_state_that_refers_to_the_model_or_is_in_a_list(sharding):
    actual, _ = assert_trains_as(DDP, 3, Counting, {"optimizer_sharding": sharding})
    assert_close(fit(3, Counting(), {"optimizer_sharding": sharding}, precision="bf16-true").float(), actual, 0.02)


class Noisy(optim.SGD):
    def step(self, closure):
        loss = super().step(closure)
        torch.rand(1)
        return loss


@pytest.mark.ranks(2)
def test_random_numbers_in_a_step_by_owner_get_a_warning():
    with pytest.warns(UserWarning, match="Noisy draws random numbers"):
        fit(2, Stack(lambda model: Noisy(model.parameters())), BY_TENSOR)
