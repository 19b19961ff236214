"""Any optimizer trains as under DDP: on slices if it is known to work element by element, and else on whole tensors."""

import functools
from collections import defaultdict
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import optim

import dszero
from dszero.state.optim.sharding import sharding_of, slots
from dszero.zero import capacity
from tests.support import parallel
from tests.support.decoders import Decoder, tiny
from tests.support.pipelines import Chain, assert_trains_as_one_device, needs_a_device_a_rank, piped
from tests.support.training import (
    DDP,
    Net,
    assert_close,
    assert_trains_as,
    both_formats,
    dataset,
    every_stage,
    fit,
    hooks,
    lightning_log,
)
from tests.trainer.test_unusual_steps import ALL_PARTITIONED

ELEMENTWISE = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "nesterov": True},
    "Adam": {"amsgrad": True, "eps": 1e-2, "lr": 0.01, "fused": True},
    "AdamW": {"eps": 1e-2, "lr": 0.01, "foreach": True},
    "Adagrad": {"initial_accumulator_value": 0.1, "lr_decay": 0.1},
    "NAdam": {"eps": 1e-2, "foreach": True},
    "RMSprop": {"eps": 1e-1, "centered": True},
    "Adadelta": {},
    "Adamax": {"eps": 1e-2},
    "ASGD": {"lr": 0.1},
    "RAdam": {"lr": 0.1},
    "Rprop": {},
}


def trained(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"] if param.grad is not None]


class Orthogonalising(optim.SGD):
    """The parameters that are marked, from step `start` on."""

    def __init__(self, params, start=0):
        super().__init__(params, lr=0.05)
        self.start = start

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        for param in trained(self):
            self.state[param]["count"] = count = self.state[param].get("count", 0) + 1
            update = param.grad
            if getattr(param, "use_muon", False) and count > self.start:
                update = update / update.norm()
                update = 1.5 * update - 0.5 * update @ update.T @ update
            param -= 0.05 * update
        return loss


class Lookahead(optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
        self.state = defaultdict(dict)

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def step(self, closure=None):
        loss = self.inner.step(closure)
        for param in trained(self):
            slow = self.state[param].setdefault("slow", param.data.clone())
            param.data.copy_(slow.lerp_(param.data, 0.5))
        return loss


class Sharpness(optim.SGD):
    """Moves the weights between two calls of the closure, by the norm over all gradients."""

    def step(self, closure):
        loss = closure()
        norm = torch.stack([param.grad.norm() for param in trained(self)]).norm()
        moves = {param: 0.05 * param.grad / norm for param in trained(self)}
        for param, move in moves.items():
            param.data.add_(move)
        closure()
        for param, move in moves.items():
            param.data = param.data - move - 0.1 * param.grad
        return loss


def patched(params):
    optimizer = optim.SGD(params, lr=0.1)
    plain = optimizer.step

    @functools.wraps(plain)
    def step(closure):
        loss = closure()
        for param in trained(optimizer):
            param.grad /= param.grad.norm() * 10
        plain()
        return loss

    optimizer.step = step
    return optimizer


OTHERS = {
    "marked": Orthogonalising,
    "late": lambda params: Orthogonalising(params, start=4),
    "Lookahead": lambda params: Lookahead(optim.AdamW(params, lr=0.01, eps=1e-2)),
    "two closures": Sharpness,
    "patched": patched,
    "Adafactor": optim.Adafactor,
}


class Optimized(Chain):
    def __init__(self, build):
        super().__init__()
        self.build, self.hidden.weight.use_muon = build, True

    def configure_optimizers(self):
        return self.build(self.parameters())


def held_share(model):
    state = model.trainer.optimizers[0].state[model.embed.weight].values()
    return (
        max(dszero.tensors.held(each).numel() for each in state if torch.is_tensor(each)) / model.embed.weight.numel()
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_element_wise_optimizers_step_slices(stage, name):
    def make():
        return Optimized(lambda params: getattr(optim, name)(params, **ELEMENTWISE[name]))

    actual, expected = assert_trains_as(DDP, stage, make)
    assert held_share(actual) < 0.7
    (optimizer,), weight = expected.trainer.optimizers, expected.embed.weight
    kept = [each for each in optimizer.state[weight].values() if each.shape == weight.shape]
    assert slots(optimizer)[weight] == len(kept)


@pytest.mark.ranks
@every_stage
@pytest.mark.parametrize("name", OTHERS)
def test_other_optimizers_step_whole_tensors(stage, name):
    settings, window = ALL_PARTITIONED if stage == 3 else None, 1 if name == "two closures" else 2
    with lightning_log() as lines:
        assert_trains_as(
            DDP, stage, lambda: Optimized(OTHERS[name]), settings, batches=6, accumulate_grad_batches=window
        )
    way = "by tensor" if name == "Adafactor" else "is replicated"
    assert sum(way in line for line in lines) == (stage > 0 and dist.get_rank() == 0)


@pytest.mark.ranks
@every_stage
@pytest.mark.parametrize("name", ["LBFGS", "Muon"])
def test_optimizers_that_take_only_some_parameters(stage, name):
    def make():
        options = {"LBFGS": {"lr": 0.5, "max_iter": 3}, "Muon": {"lr": 0.01}}[name]
        model = Optimized(lambda _: getattr(optim, name)([model.hidden.weight, model.back.weight], **options))
        return model

    assert_trains_as(DDP, stage, make, max_epochs=1, batches=2 if name == "LBFGS" else 1)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("stage", "precision", "offload"),
    [(0, "bf16-true", {}), (1, "16-true", {}), (2, "bf16-true", {"optimizer": "cpu"}), (3, "bf16-true", {})],
)
def test_whole_tensors_are_stepped_as_fp32_masters(stage, precision, offload):
    def masters(sharding):
        found, model = [], Optimized(lambda params: optim.SGD(params, lr=0.01, momentum=0.9))
        note = hooks(on_train_end=lambda *_: found.extend(map(dszero.tensors.read, model.parameters())))
        scale = {"fp16": {"initial_scale_power": 6}} if precision == "16-true" else {}
        settings = {"optimizer_sharding": sharding, "offload": offload, "deepspeed": scale}
        fit(stage, model, settings, precision=precision, callbacks=[note])
        return found

    assert_close(masters("replicated"), masters("elementwise"), 1e-7)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("places", ["cpu none", "cpu cpu", pytest.param("nvme nvme", marks=pytest.mark.slow)])
def test_whole_tensors_with_offload(places, tmp_path):
    offload = dict(zip(("optimizer", "parameters"), places.split(), strict=True))
    offload |= {"nvme_path": tmp_path} if "nvme" in places else {}
    assert_trains_as(DDP, 3, lambda: Optimized(OTHERS["Lookahead"]), {"offload": offload})


@needs_a_device_a_rank
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["marked", "Adafactor"])
def test_whole_tensors_in_a_pipeline(name):
    assert_trains_as_one_device(piped(), lambda: Optimized(OTHERS[name]))


class Factored(Decoder):
    def configure_optimizers(self):
        return optim.Adafactor(self.parameters(), eps=(1e-3, 1e-3))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("axis", "stage"), [("tensor", 0), ("tensor", 3), ("expert", 2)])
def test_whole_tensors_of_divided_layers(axis, stage):
    parallel.assert_trains_right(
        axis, stage, lambda: parallel.mixtral(Factored) if axis == "expert" else Factored(tiny("llama"))
    )


@pytest.mark.ranks
@both_formats
@pytest.mark.parametrize("name", ["late", "Adafactor"])
def test_replicated_state_resumes_at_another_stage(format, name, tmp_path):
    saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    fit(2, Optimized(OTHERS[name]), {"checkpoint": {"format": format}}, callbacks=[saving])
    assert_close(
        fit(3, Optimized(OTHERS[name]), ckpt_path=tmp_path / "epoch=0.ckpt"), fit(DDP, Optimized(OTHERS[name]))
    )


@pytest.mark.ranks
def test_an_optimizer_that_replaces_the_first_is_judged_anew():
    def replace(trainer, module):
        if trainer.current_epoch:
            trainer.optimizers = [optim.Adafactor(module.parameters())]

    assert_trains_as(DDP, 2, callbacks=lambda: [hooks(on_train_epoch_start=replace)])


class Momentum(optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.ranks(2)
def test_the_user_may_declare_an_optimizer_element_wise():
    def make():
        return Optimized(lambda params: Momentum(params, lr=0.1, momentum=0.9))

    assert held_share(assert_trains_as(DDP, 2, make)[0]) == 1
    assert held_share(assert_trains_as(DDP, 2, make, {"optimizer_sharding": "elementwise"})[0]) < 0.7
    plans = [dszero.plan(make(), dataset(4)[:], devices=2, optimizer_sharding=each) for each in ("auto", "elementwise")]
    assert [max(each.choice.stage for each in plan.candidates) for plan in plans] == [0, 3]


@pytest.mark.ranks
def test_what_cannot_be_stepped_is_refused_with_the_weights_untouched():
    with pytest.raises(dszero.ConfigError, match="Lookahead wraps another optimizer"):
        fit(2, model := Optimized(OTHERS["Lookahead"]), {"optimizer_sharding": "elementwise"})
    assert_close(model, Net(), 0)
    little_memory = mock.patch.object(capacity, "free_bytes", lambda _: 100_000)
    with little_memory, pytest.raises(dszero.ConfigError, match=r"Orthogonalising is replicated.*'tensor'"):
        fit(2, Optimized(Orthogonalising))


def test_only_an_unchanged_known_class_counts_as_element_wise():
    class Preset(optim.Adamax):
        def __init__(self, params):
            super().__init__(params, lr=0.1)

    class Rescaling(optim.Adam):
        def _init_group(self, *args):
            return super()._init_group(*args)

    params = [torch.zeros(1, requires_grad=True)]
    optim.lr_scheduler.StepLR(scheduled := Preset(params), 1)
    candidates = [scheduled, Rescaling(params), Momentum(params), patched(params)]
    assert [sharding_of(each, "auto").finest for each in candidates] == ["elementwise", None, None, None]
