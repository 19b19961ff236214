"""`dszero.tensors`, `gathered` and `offloaded` mean the same at every stage."""

import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

import dszero
from dszero import tensors
from tests.support.training import DDP, Net, assert_close, device, every_stage, fit, hooks, sharded_stages
from tests.trainer.test_precision import TORCHS_LINEAR, mixed_fp16

pytestmark = [pytest.mark.ranks]


def plain_state(trainer, param):
    state = trainer.optimizers[0].state.get(param, {})
    return {"weight": param.data, "grad": param.grad, **state}


@every_stage
@pytest.mark.parametrize("half", [False, True])
def test_read_and_norm_equal_plain_torch(stage, half):
    expected, actual, orders = {}, {}, (0, 1, 2, 3.5, math.inf)

    def plain(trainer, module, _):
        for name, param in module.named_parameters():
            expected.update({(name, k): v if v is None else v.clone() for k, v in plain_state(trainer, param).items()})

    def ours(trainer, module, _):
        if trainer.global_step == 0:
            return
        params = dict(module.named_parameters())
        for name, what in expected:
            actual[name, what] = whole = tensors.read(params[name], what)
            if whole is not None and what != "step":
                part = whole.flatten()[tensors.local_slice(params[name])]
                assert_close(tensors.read(params[name], what, local=True), part, 0)
        for what in ("weight", "grad", "exp_avg"):
            flat = torch.cat([v.flatten() for (_, key), v in actual.items() if key == what and v is not None]).double()
            for order in orders:
                assert tensors.norm(module, what, order).item() == pytest.approx(flat.norm(order).item(), rel=1e-4)

    flags = {"max_steps": 2, "accumulate_grad_batches": 2}
    fit(DDP, callbacks=[hooks(on_before_optimizer_step=plain)], **flags, **(mixed_fp16() if half else {}))
    settings = TORCHS_LINEAR if half and stage == 3 else {}
    fit(
        stage,
        None,
        settings,
        callbacks=[hooks(on_before_optimizer_step=ours)],
        **flags,
        **(mixed_fp16() if half else {}),
    )
    assert expected["frozen.weight", "grad"] is None
    assert_close(actual, expected)


@every_stage
@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("what", ["weight", "grad", "exp_avg"])
def test_a_write_counts_as_in_plain_torch(stage, what, local):
    def targets(trainer, module):
        chosen = [
            module.embed.weight,
            module.norm.bias,
            module.temperature,
            *[module.frozen.weight] * (what == "weight"),
        ]
        for param in chosen if trainer.global_step == 2 else ():
            yield param, torch.linspace(-0.1, 0.3, tensors.shape(param).numel(), device=device())

    def plain(trainer, module, _):
        for param, values in targets(trainer, module):
            plain_state(trainer, param)[what].copy_(values.view_as(param))

    def ours(trainer, module, _):
        for param, values in targets(trainer, module):
            value = values[tensors.local_slice(param)] if local else values.view(tensors.shape(param))
            tensors.write(param, what, value, local=local)

    assert_close(*(fit(s, callbacks=[hooks(on_before_optimizer_step=f)]) for s, f in ((stage, ours), (DDP, plain))))


@every_stage
def test_a_written_weight_reaches_the_master_and_the_module(stage):
    def check(trainer, module, *_):
        for param in (module.embed.weight, module.norm.bias):
            value = torch.full(tensors.shape(param), 1.0001, device=device())
            tensors.write(param, "weight", value)
            assert_close(tensors.read(param), value, 0)
            with dszero.gathered(module):
                assert_close(param.data, value.bfloat16(), 0)
        trainer.should_stop = True

    assert fit(stage, precision="bf16-true", callbacks=[hooks(on_train_batch_end=check)]).global_step == 1


@every_stage
@pytest.mark.parametrize("local", [False, True])
def test_update_grads(stage, local):
    def plain(_, module, __):
        for param in module.parameters():
            param.grad = None if param.grad is None else param.grad.clamp(min=0)

    def ours(_, module, __):
        tensors.update_grads(module, lambda grad: grad.clamp(min=0), local=local)

    assert_close(*(fit(s, callbacks=[hooks(on_before_optimizer_step=f)]) for s, f in ((stage, ours), (DDP, plain))))


@pytest.mark.ranks(2)
@sharded_stages
@pytest.mark.real_device
def test_a_norm_takes_one_collective_and_a_local_read_none(stage):
    def count(_, module, __):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            tensors.norm(module, "grad")
            tensors.read(module.embed.weight, "grad", local=True)
        counts.append(sum(event.name.startswith("c10d::") for event in profile.events()))

    counts = []
    fit(stage, callbacks=[hooks(on_before_optimizer_step=count)], max_steps=1)
    assert counts == [1]


@every_stage
def test_a_gradient_at_the_wrong_moment_names_the_hook(stage):
    moments = []

    def refused(trainer, module, *_):
        if trainer.fit_loop.epoch_loop.batch_idx == 0 or module._current_fx_name != "on_after_backward":
            with pytest.raises(dszero.ShardError, match="on_before_optimizer_step"):
                tensors.read(module.hidden.weight, "grad")
            moments.append(module._current_fx_name)

    names = ["on_train_batch_start", "on_after_backward", "on_train_batch_end"]
    fit(stage, callbacks=[hooks(**dict.fromkeys(names, refused))], max_steps=1, accumulate_grad_batches=2)
    assert moments == [*names, names[0], names[2]]


def test_bad_arguments():
    def check(_, module, __):
        with pytest.raises(dszero.ShardError, match="makes its state at the parameter's first step"):
            tensors.read(module.hidden.weight, "exp_avg")
        with pytest.raises(ValueError, match=r"shape \(53, 101\)"):
            tensors.write(module.hidden.weight, "weight", torch.zeros(3))
        with pytest.raises(dszero.ShardError, match="frozen"):
            tensors.write(module.frozen.bias, "grad", torch.zeros(53))

    assert fit(3, callbacks=[hooks(on_before_optimizer_step=check)], max_steps=1).global_step == 1


@every_stage
def test_gathered_gives_ordinary_tensors_and_keeps_edits(stage):
    def edit(_, module, __):
        with dszero.gathered(module, grads=True), dszero.gathered(module.embed):
            assert type(module.embed.weight.data) is type(module.embed.weight.grad) is torch.Tensor
            module.embed.weight.data[::2] *= module.embed.weight.grad.norm()
            module.frozen.weight.data = module.frozen.weight.data.T.contiguous()
            module.hidden.weight.grad = module.hidden.weight.grad.flip(0)
            for _ in range(dist.get_rank()):  # Inside, the module runs without the other ranks.
                module(torch.arange(3, device=device()))

    assert_close(*(fit(each, callbacks=[hooks(on_before_optimizer_step=edit)]) for each in (stage, DDP)))


@every_stage
def test_edits_in_place_between_steps_persist(stage):
    def clamp(_, module, *__):
        with torch.no_grad():
            module.embed.weight.clamp_(-0.3, 0.3)
        module.hidden.weight.data.mul_(0.9)
        module.back.weight.data = module.back.weight.data * 1.1

    assert_close(*(fit(each, callbacks=[hooks(on_train_batch_end=clamp)]) for each in (stage, DDP)))


class Resting(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.0), "interval": "step"}]


@every_stage
def test_a_half_precision_edit_leaves_the_other_elements_their_masters(stage):
    seen = []

    def edit(trainer, module, *_):
        seen.append(tensors.read(module.embed.weight))
        with dszero.gathered(module) if stage == 3 else nullcontext():
            module.embed.weight.data[::2] = 7

    fit(stage, Resting(), precision="bf16-true", max_steps=2, callbacks=[hooks(on_train_batch_end=edit)])
    assert not torch.equal(seen[0], seen[0].bfloat16().float())
    seen[0][::2] = 7
    assert_close(seen[1], seen[0], 0)


@every_stage
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_training_goes_on_alike_after_offloaded(stage, precision):
    def park(trainer, module, *_):
        state = trainer.optimizers[0].state.get(module.embed.weight)
        storage = state and tensors.held(state["exp_avg"]).untyped_storage()
        with dszero.offloaded(trainer, include=["optimizer", "master", "gradients", "weights"]):
            if state:
                assert storage.nbytes() == 0 and tensors.held(state["exp_avg"]).device.type == "cpu"
        with dszero.offloaded(trainer), dszero.gathered(module), torch.no_grad():
            assert module(torch.arange(3, device=device())).isfinite().all()

    flags = {"precision": precision, "accumulate_grad_batches": 2}
    assert_close(fit(stage, callbacks=[hooks(on_train_batch_end=park)], **flags), fit(stage, **flags), 0)
