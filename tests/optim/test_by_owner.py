"""Per-tensor optimizers, stepped by one owner for each parameter, together with the other features."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import optim

import dszero
from dszero.recipes import MuonWithAdamW
from tests.optim.test_libraries import NAMED
from tests.support import parallel
from tests.support.decoders import Decoder, tiny
from tests.support.optimizers import SMALL_BUCKETS, Stack, held_bytes, most_held
from tests.support.pipelines import assert_trains_as_one_device, needs_a_device_a_rank, piped
from tests.support.training import (
    ALONE,
    DDP,
    assert_close,
    assert_trains_as,
    both_formats,
    dataset,
    every_stage,
    fit,
    hooks,
    lightning_log,
    sharded_stages,
)
from tests.trainer.test_optimizers import Optimized

BY_TENSOR = {"optimizer_sharding": "tensor"}


class Normalised(optim.Optimizer):
    """A user's own. It counts in three places, reads marks and positions, and keeps state of several kinds."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})
        self.calls = torch.zeros(())
        self.most_gradients = 0

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        self.calls += 1
        seen = [param for group in self.param_groups for param in group["params"] if param.grad is not None]
        self.most_gradients = max(self.most_gradients, sum(param.grad.numel() for param in seen))
        for group in self.param_groups:
            if all(param.grad is None for param in group["params"]):
                continue
            group["count"] = group.get("count", 0) + 1
            for index, param in enumerate(group["params"]):
                if param.grad is not None:
                    self._update(param, group["lr"] / (1 + index / 10) / (self.calls + group["count"]).sqrt())
        return loss

    def _update(self, param, lr):
        state = self.state[param]
        state["step"] = state.get("step", 0) + 1
        state["momentum"] = 0.5 * state.get("momentum", 0) + param.grad / state["step"]
        update = state["momentum"]
        if param.ndim == 2:
            state["factors"] = [param.grad.square().mean(0), {"transposed": update.T}]
            update = update / (update.norm() + 0.1) * getattr(param, "scale", 1)
        param.data = param.data - lr * update


def own(model):
    model.head.weight.scale = 3
    return Normalised(model.groups())


def factored(model):
    return optim.Adafactor(model.parameters(), eps=(1e-3, 1e-3))


def scheduled(build):
    def configure(model):
        optimizer = build(model)
        return [optimizer], [{"scheduler": optim.lr_scheduler.StepLR(optimizer, 1, 0.8), "interval": "step"}]

    return configure


BUILDS = {"known": (factored, SMALL_BUCKETS), "declared": (own, BY_TENSOR)}
on_2_and_4_ranks = pytest.mark.parametrize("count", [pytest.param(n, marks=pytest.mark.ranks(n)) for n in (2, 4)])
both_kinds = pytest.mark.parametrize("kind", BUILDS)


@pytest.mark.ranks
@every_stage
@both_kinds
def test_accumulation_clipping_and_a_scheduler(stage, kind):
    build, settings = BUILDS[kind]
    settings = settings if stage or kind == "declared" else None
    flags = {"batches": 5, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    with lightning_log() as lines:
        assert_trains_as(DDP, stage, lambda: Stack(scheduled(build)), settings, **flags)
    assert sum("is sharded by tensor" in line for line in lines) == (stage > 0 and dist.get_rank() == 0)


@on_2_and_4_ranks
@sharded_stages
def test_muon_state_is_balanced(count, stage):
    model = fit(stage, Stack(NAMED["Muon"][1], depth=7), max_epochs=1)
    state = model.trainer.optimizers[0].state
    held = sum(dszero.tensors.held(state[param]["momentum_buffer"]).numel() for param in model.matrices())
    assert 0 < held <= 1.3 / count * sum(param.numel() for param in model.matrices())


@pytest.mark.ranks(2)
def test_an_unknown_optimizer_is_sharded_only_on_the_users_word():
    with lightning_log() as lines:
        (replicated,) = fit(3, Stack(own)).trainer.optimizers
    assert dist.get_rank() or any("Normalised is replicated, since its class is unknown" in line for line in lines)
    (sharded,) = fit(3, Stack(own), BY_TENSOR).trainer.optimizers
    assert most_held(sharded) < 0.6 * held_bytes(replicated)
    assert sharded.most_gradients < 0.6 * replicated.most_gradients
    assert [group["count"] for group in sharded.param_groups] == [sharded.calls, 6]


@pytest.mark.ranks(2)
def test_the_element_wise_groups_of_a_mixed_optimizer_are_in_flat_shards():
    model = fit(3, Stack(lambda model: MuonWithAdamW(model.groups())))
    state = model.trainer.optimizers[0].state
    assert dszero.tensors.held(state[model.embed.weight]["exp_avg"]).numel() == model.embed.weight.numel() // 2
    matrix = model.matrices()[0]
    assert dszero.tensors.held(state[matrix]["momentum_buffer"]).numel() in (0, matrix.numel())


@pytest.mark.ranks(2)
@both_kinds
@pytest.mark.parametrize(
    ("stage", "precision", "offload"),
    [
        (1, "16-true", ""),
        (2, "bf16-true", "cpu"),
        (2, "32-true", "cpu"),
        (3, "bf16-true", ""),
        (3, "bf16-true", "cpu cpu"),
        pytest.param(3, "bf16-true", "nvme nvme", marks=pytest.mark.slow),
    ],
)
def test_masters_and_offload_give_what_replicated_state_gives(kind, stage, precision, offload, tmp_path):
    """DDP has no masters. A callback edits a weight, which the masters must follow."""
    build, settings = BUILDS[kind]
    places = dict(zip(("optimizer", "parameters"), offload.split(), strict=False))
    places |= {"nvme_path": tmp_path} if "nvme" in offload else {}
    scale = {"deepspeed": {"fp16": {"initial_scale_power": 6}}} if precision == "16-true" else {}

    def masters(settings):
        found, model = [], Stack(build, width=160)
        note = hooks(
            on_train_epoch_start=lambda *_: model.head.weight.data.mul_(0.5),
            on_train_end=lambda *_: found.extend(map(dszero.tensors.read, model.parameters())),
        )
        fit(stage, model, settings | scale | {"offload": places}, precision=precision, callbacks=[note])
        return found

    assert_close(masters(settings), masters(settings | {"optimizer_sharding": "replicated"}), 1e-7)


@pytest.mark.ranks
@sharded_stages
@both_kinds
def test_unfreezing_adds_owners(stage, kind):
    def make():
        model = Stack(lambda model: BUILDS[kind][0](model))
        model.blocks[0].requires_grad_(False)
        return model

    def unfreeze(trainer, model):
        model.blocks[0].requires_grad_(trainer.current_epoch == 1)

    assert_trains_as(ALONE, stage, make, BUILDS[kind][1], lambda: [hooks(on_train_epoch_start=unfreeze)], max_epochs=3)


@needs_a_device_a_rank
@on_2_and_4_ranks
@pytest.mark.parametrize("stage", [0, 1])
@both_kinds
def test_a_pipeline(count, stage, kind):
    build, settings = (Normalised, BY_TENSOR) if kind == "declared" else (optim.Adafactor, None)
    assert_trains_as_one_device(piped(stage=stage), lambda: Optimized(build), settings)


@needs_a_device_a_rank
@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 1])
@pytest.mark.parametrize("build", [optim.Adafactor, optim.SGD])
def test_a_pipeline_steps_weights_that_were_given_new_storage(stage, build):
    def shrink(_, module, *__):
        for param in module.parameters():
            param.data = param.data * 0.9

    def callbacks():
        return [hooks(on_train_batch_end=shrink)]

    assert_trains_as_one_device(piped(stage=stage), lambda: Optimized(build), callbacks=callbacks)


class Declared(Decoder):
    def configure_optimizers(self):
        return Normalised(self.parameters())


@on_2_and_4_ranks
@pytest.mark.parametrize(("axis", "stage"), [("tensor", 0), ("tensor", 2), ("tensor", 3), ("expert", 1), ("expert", 3)])
def test_an_owner_sees_whole_matrices_of_divided_layers(count, axis, stage):
    def make():
        return parallel.mixtral(Declared) if axis == "expert" else Declared(tiny("llama"))

    parallel.assert_trains_right(axis, stage, make, settings=BY_TENSOR)


@both_formats
@both_kinds
def test_state_resumes_on_another_number_of_ranks(format, kind, on_ranks, tmp_path):
    on_ranks(3, save_one_epoch, kind, format, tmp_path)
    on_ranks(2, resume, kind, tmp_path)


def save_one_epoch(kind, format, folder):
    settings = BUILDS[kind][1] | {"checkpoint": {"format": format, "async_save": True}}
    fit(3, Stack(BUILDS[kind][0]), settings, callbacks=[ModelCheckpoint(folder, "saved")], max_epochs=1)


def resume(kind, folder):
    def restore_calls(trainer, _):
        trainer.optimizers[0].calls = torch.tensor(3.0)

    build, settings = BUILDS[kind]
    expected = fit(DDP, Stack(build))
    for each in (settings, {"optimizer_sharding": "replicated"}):
        options = {"ckpt_path": folder / "saved.ckpt", "callbacks": [hooks(on_train_start=restore_calls)]}
        assert_close(fit(2, Stack(build), each, **options), expected)


@pytest.mark.ranks
@sharded_stages
def test_callbacks_read_and_edit_the_state_as_under_ddp(stage):
    def run(stage, settings=None):
        seen = []

        def use(trainer, model, *_):
            (optimizer,) = trainer.optimizers
            weight, given = model.head.weight, {"optimizer": optimizer}
            state = optimizer.state[weight]
            seen.append([each["step"] for each in optimizer.state.values()])
            seen.append([float(each["momentum"].sum()) for each in optimizer.state.values()])
            seen.extend([state["factors"][1]["transposed"] @ weight, dszero.tensors.read(weight, "factors", **given)])
            seen.append(dszero.tensors.norm(model, "momentum", **given))
            momentum = dszero.tensors.read(weight, "momentum", **given)
            own = dszero.tensors.read(weight, "momentum", local=True, **given)
            assert own.equal(momentum.flatten()[dszero.tensors.local_slice(weight)])
            dszero.tensors.write(weight, "momentum", 2 * momentum, **given)
            optimizer.state[model.embed.weight]["momentum"].mul_(0.5)
            optimizer.state[model.head.bias]["momentum"] = torch.ones_like(model.head.bias)
            if trainer.global_step == 3:
                optimizer.state.clear()

        return fit(stage, Stack(own), settings, callbacks=[hooks(on_train_batch_end=use)]).state_dict(), seen

    assert_close(run(stage, BY_TENSOR), run(DDP))


@pytest.mark.ranks
@both_kinds
def test_hooks_run_once_around_the_step_on_all_parameters(kind):
    def build(model):
        optimizer = BUILDS[kind][0](model)
        model.norms = []
        note = model.norms.append
        optimizer.register_step_pre_hook(lambda *_: note(float(model.head.weight.detach().norm())))
        optimizer.register_step_post_hook(lambda *_: note(float(model.head.weight.grad.norm())))
        return optimizer

    actual = fit(3, Stack(build), BUILDS[kind][1])
    assert_close(actual.norms, fit(DDP, Stack(build)).norms)


def test_the_planner_counts_the_fullest_owner():
    def state(build, **options):
        plan = dszero.plan(Stack(build), dataset(4)[:], devices=8, device_memory="1GiB", **options)
        return {each.choice.stage: each.optimizer for each in plan.candidates}

    muon = state(NAMED["Muon"][1])
    assert (muon[0], muon[3]) == (4 * 4 * 64 * 68, 4 * 64 * 68)
    assert list(state(own)) == [0]
    assert list(state(own, optimizer_sharding="tensor")) == [0, 1, 2, 3]
