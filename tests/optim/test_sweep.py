"""Every class of `pytorch_optimizer` equals DDP, and each that is listed as per-tensor is so under all its flags."""

import inspect
import random
import types
from pathlib import Path

import pytest
import pytorch_optimizer
import torch
from torch import optim

from dszero.state.optim.known import KNOWN
from dszero.state.optim.sharding import sharding_of
from tests.support import oracles
from tests.support.optimizers import SMALL_BUCKETS, Stack
from tests.support.training import DDP, assert_close, fit, sharded_stages

CLASSES = {
    kind.__name__: kind
    for kind in vars(pytorch_optimizer).values()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and kind.__module__.startswith("pytorch_optimizer")
}
WRAPPERS = {"Lookahead", "OrthoGrad", "ScheduleFreeWrapper", "TRAC", "Magma", "PCGrad"}
SHARPNESS_AWARE = {"SAM", "LookSAM", "FriendlySAM"}
NOT_RUN = {"LOMO", "AdaLOMO", "SafeFP16Optimizer", "AdaHessian", "SophiaH"}
"""DDP cannot run them either, as docs/optimizers.md explains."""
OPTIONS = {
    "AdaShift": {"keep_num": 2},
    "TRAC": {"s_prev": 0.01},
}


def build(kind, groups, **given):
    usual = {"lr": 0.01, "weight_decay": 0.01, "num_iterations": 20, "num_data": 100}
    options = {name: value for name, value in usual.items() if name in inspect.signature(kind).parameters} | given
    if kind.__name__ in WRAPPERS:
        return kind(optim.SGD(groups, lr=0.1, momentum=0.9), **given)
    if kind.__name__ in SHARPNESS_AWARE:
        return kind(groups, optim.SGD, lr=0.1, momentum=0.9)
    return kind(groups, **options)


def for_model(name, model):
    kind = CLASSES[name]
    if name == "AdamMini":
        return kind(model, lr=0.01, num_embeds=16, num_heads=2)
    if name in ("SpectralSphere", "LoRARite"):
        return build(kind, model.matrices())
    if name == "DistributedMuon":  # Its own all-gather needs equal shapes.
        return build(kind, [{"params": model.matrices()[::2], "use_muon": True}])
    if name == "WSAM":
        return kind(model, model.parameters(), optim.SGD, lr=0.1)
    if name == "GSAM":
        base = optim.SGD(model.parameters(), lr=0.1)
        rho = types.SimpleNamespace(step=lambda: 0.05)
        return kind(model.parameters(), base, model, rho)
    return build(kind, model.groups(), **OPTIONS.get(name, {}))


class WithGlobalLoss(Stack):
    """Some optimizers read the closure's loss. If each rank had its own, DDP's ranks would drift apart."""

    def training_step(self, batch):
        loss = self.loss(batch)
        return loss + (self.all_gather(loss.detach()).mean() - loss.detach())


class InPhases(Stack):
    """Drives the sharpness-aware optimizers that Lightning's closure cannot."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.automatic_optimization = False

    def training_step(self, batch):
        (optimizer,) = self.trainer.optimizers

        def backward():
            optimizer.zero_grad()
            with torch.enable_grad():
                self.manual_backward(loss := self.loss(batch))
            return None, loss

        if isinstance(optimizer, pytorch_optimizer.GSAM):
            optimizer.step(backward)
            return
        phases = ["first_step", "second_step", "third_step"][: 2 + isinstance(optimizer, pytorch_optimizer.BSAM)]
        for phase in phases:
            backward()
            getattr(optimizer, phase)()


def trained(stage, name):
    random.seed(0)
    kind = InPhases if name in ("SAM", "BSAM", "GSAM") else WithGlobalLoss
    return fit(stage, kind(lambda model: for_model(name, model), width=16), SMALL_BUCKETS, validate=True)


@pytest.mark.ranks(2)
@sharded_stages
@pytest.mark.parametrize("name", sorted(CLASSES.keys() - NOT_RUN))
@pytest.mark.exhaustive
def test_each_class_equals_ddp(stage, name):
    expected = oracles.once(lambda: trained(DDP, name), "sweep", name)
    assert not torch.equal(expected.blocks[0][0].weight, Stack(None, width=16).blocks[0][0].weight)
    assert_close(trained(stage, name), expected)


SHAPES = [(8, 6), (6, 8), (8,), (4, 3, 2, 2), (6, 6), (5,)]
PER_TENSOR = sorted(name for name in CLASSES if getattr(KNOWN.get(f"pytorch_optimizer.{name}"), "way", "") == "tensor")


def stepped(kind, options, own):
    """Steps as an owner of the parameters `own` does. The others are NaN, and the fifth sometimes has no gradient."""
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, generator=generator).requires_grad_() for shape in SHAPES]
    groups = [{"params": [p for p in params if (p.ndim > 1) == flag], "use_muon": flag} for flag in (True, False)]
    optimizer = build(kind, groups, **options)
    if sharding_of(optimizer, "auto").way != "tensor":
        return None
    getattr(optimizer, "train", lambda: None)()
    for index in set(range(len(params))) - set(own):
        params[index].data.fill_(torch.nan)
    rng = torch.get_rng_state()
    for step in range(7):
        for index, param in enumerate(params):
            gradient = 3 * torch.randn(param.shape, generator=generator)
            param.grad = gradient if index in own and (index, step % 4) != (4, 0) else None
        before = params[4].clone()
        optimizer.step()
        assert params[4].grad is not None or 4 not in own or params[4].equal(before)
    assert torch.get_rng_state().equal(rng)
    return params


@pytest.mark.parametrize("name", PER_TENSOR)
def test_a_listed_class_updates_each_tensor_by_itself(name):
    kind = CLASSES[name]
    defaults = {key: each.default for key, each in inspect.signature(kind).parameters.items()}
    flipped = [{key: not value} for key, value in defaults.items() if isinstance(value, bool) and key != "merge_dims"]
    others = [{key: value} for key, value in {"foreach": False, "max_grad_norm": 0.5}.items() if key in defaults]
    for options in [{}, *flipped, *others]:
        together = stepped(kind, options, range(len(SHAPES)))
        assert together or options
        for own in ([0, 2, 3], [1, 4, 5]) if together else ():
            apart = stepped(kind, options, own)
            for index in own:
                torch.testing.assert_close(apart[index], together[index], equal_nan=True, msg=str(options))


def test_the_manual_has_the_counts():
    manual = " ".join((Path(__file__).parents[2] / "docs/optimizers.md").read_text(encoding="utf-8").split())
    assert f"{len(CLASSES) - len(NOT_RUN)} of the {len(CLASSES)} classes" in manual
    assert f"{len(PER_TENSOR)} classes of `pytorch_optimizer`" in manual
    assert all(f"`{name}`" in manual for name in NOT_RUN)


class WithGraph(Stack):
    def backward(self, loss):
        loss.backward(create_graph=True)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph=True")
@pytest.mark.parametrize("stage", [0, 2])
def test_a_reduced_gradient_has_no_graph_that_would_part_the_ranks(stage):
    with pytest.raises(RuntimeError, match="does not require grad"):
        fit(stage, WithGraph(lambda model: build(CLASSES["SophiaH"], model.groups())))
