"""Optimizers that wrap another, keep unusual state, or reach into the weights' memory."""

import functools
from collections import defaultdict
from unittest import mock

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import optim

import dszero
from tests.support.training import DDP, Net, assert_close, assert_trains_as, fit, hooks
from tests.trainer.test_optimizers import trained
from tests.trainer.test_unusual_steps import ALL_PARTITIONED

pytestmark = [pytest.mark.ranks(2)]


class Optimized(Net):
    def __init__(self, build):
        super().__init__()
        self.build = build

    def configure_optimizers(self):
        return self.build([param for param in self.parameters() if param.requires_grad])


def resumed(stage, build, folder, **flags):
    fit(stage, Optimized(build), callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=-1)], **flags)
    return fit(stage, Optimized(build), ckpt_path=folder / "epoch=0.ckpt", **flags)


class Wrapper(optim.Optimizer):
    def __init__(self, params):
        self.base = optim.SGD(params, lr=0.1, momentum=0.9)
        self.param_groups, self.defaults, self.state = self.base.param_groups, self.base.defaults, defaultdict(dict)

    def zero_grad(self, set_to_none=True):
        self.base.zero_grad(set_to_none)

    def state_dict(self):
        return self.base.state_dict()

    def load_state_dict(self, state):
        self.base.load_state_dict(state)
        self.param_groups = self.base.param_groups


class Delegating(Wrapper):
    """All of its state is the inner optimizer's, and so is its state dict."""

    def step(self, closure=None):
        loss = self.base.step(closure)
        for param in trained(self):
            slow = self.base.state[param].setdefault("slow", param.data.clone())
            param.data.copy_(slow.lerp_(param.data, 0.5))
        return loss


def test_a_wrapper_that_delegates_its_state_dict_resumes(tmp_path):
    assert_close(resumed(2, Delegating, tmp_path), fit(DDP, Optimized(Delegating)))


class OwnFormat(Wrapper):
    def __init__(self, params):
        super().__init__(params)
        self.base = optim.AdamW(params, lr=0.01, eps=1e-2)
        self.param_groups = self.base.param_groups

    def step(self, closure=None):
        return self.base.step(closure)

    def state_dict(self):
        return {"inner": self.base.state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])


class ListedState(optim.Optimizer):
    """Keeps its factors in a list, as SOAP and PSGD do."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    def step(self, closure):
        loss = closure()
        for param in trained(self):
            (factor,) = self.state[param].setdefault("factors", [param.new_ones(1)])
            factor.lerp_(param.grad.square().mean()[None], 0.1)
            param.data.sub_(0.1 * param.grad / factor[0].sqrt())
        return loss


@pytest.mark.parametrize("build", [OwnFormat, ListedState])
def test_replicated_state_resumes_in_half_precision(build, tmp_path):
    """DDP has no masters, so the oracle is the run that was not interrupted."""
    expected = fit(2, Optimized(build), precision="bf16-true")
    assert_close(resumed(2, build, tmp_path, precision="bf16-true"), expected)


class HeavyBall(optim.Optimizer):
    """Updates out of place, so that the last weights need no copy."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    def step(self, closure):
        loss = closure()
        for param in trained(self):
            now, before = param.data, self.state[param].get("before", param.data)
            param.data = now - 0.1 * param.grad + 0.9 * (now - before)
            self.state[param]["before"] = now
        return loss


@pytest.mark.parametrize("stage", [2, 3])
def test_an_optimizer_keeps_the_data_that_it_replaced(stage):
    assert_trains_as(DDP, stage, lambda: Optimized(HeavyBall))


def with_buckets(params):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(params, optim.SGD, parameters_as_bucket_view=True, lr=0.1)


@pytest.mark.real_device
def test_an_optimizer_that_puts_the_weights_into_a_buffer_of_its_own():
    with pytest.raises(dszero.ConfigError, match="into a buffer of its own"):
        fit(2, Optimized(with_buckets))


def with_a_hook(params):
    def decay_what_was_used(optimizer, *_):
        for param in trained(optimizer):
            param.data.mul_(0.99)

    optimizer = optim.SGD(params, lr=0.1)
    optimizer.register_step_post_hook(decay_what_was_used)
    return optimizer


def test_a_hook_after_the_step_sees_the_gradients():
    assert_trains_as(DDP, 2, lambda: Optimized(with_a_hook))


def test_a_known_class_that_is_patched():
    plain = optim.SGD.step

    @functools.wraps(plain)
    def centralised(self, closure=None):
        loss = closure and closure()
        for param in trained(self):
            if param.ndim > 1:
                param.grad -= param.grad.mean(1, keepdim=True)
        plain(self)
        return loss

    with mock.patch.object(optim.SGD, "step", centralised):
        assert_trains_as(DDP, 2, lambda: Optimized(lambda params: optim.SGD(params, lr=0.1)))


class Normalising(Wrapper):
    """Has the inner optimizer under the name that `LightningOptimizer` uses."""

    def __init__(self, params):
        super().__init__(params)
        self._optimizer = self.base

    def step(self, closure):
        loss = closure()
        for param in trained(self):
            param.grad /= 10 * param.grad.norm() + 1
        self._optimizer.step()
        return loss


def test_a_wrapper_whose_attribute_is_named_optimizer():
    assert_trains_as(DDP, 2, lambda: Optimized(Normalising))


class Plain(optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("kind", [optim.SGD, Plain])
def test_a_saliency_backward_that_lightning_clears(kind):
    def saliency(trainer, module, outputs, batch, index):
        module.zero_grad()
        module.loss(batch).backward()

    def make():
        return Optimized(lambda params: kind(params, lr=0.1))

    assert_trains_as(DDP, 2, make, callbacks=lambda: [hooks(on_train_batch_end=saliency)])


class Manual(Optimized):
    def __init__(self, build):
        super().__init__(build)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


def test_a_replicated_step_inside_a_manual_step():
    assert_trains_as(DDP, 3, lambda: Manual(optim.Adafactor), ALL_PARTITIONED, validate=True)
