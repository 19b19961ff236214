import math

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint

import dszero
from dszero.callbacks import GradientMonitor, MemoryMonitor, OverflowMonitor, ShardedEMA
from tests.support.training import (
    ALONE,
    DDP,
    Net,
    Recorder,
    assert_close,
    both_formats,
    device,
    every_stage,
    fit,
    hooks,
    lightning_log,
    loader,
    sharded_stages,
    trainer_for,
)
from tests.trainer.test_precision import Overflowing, mixed_fp16
from tests.trainer.test_research_code import GAN, Thawing

pytestmark = [pytest.mark.ranks]


def logged(stage, callbacks, model=None, **flags):
    logger = Recorder()
    fit(stage, model, callbacks=callbacks, logger=logger, log_every_n_steps=1, **flags)
    return logger.values


@every_stage
def test_gradient_monitor_equals_plain_torch(stage):
    expected, before, limit = {}, {}, 2.1

    def flat(module, of):
        return torch.cat([of(param).flatten() for param in module.parameters() if param.requires_grad]).double()

    def note(name, value):
        expected.setdefault(name, []).append(float(value))

    def measure(_, module, __):
        for name, layer in (("total", module), ("hidden", module.hidden)):
            before[name] = flat(layer, lambda param: param.data)
            note(f"grad_norm/{name}", flat(layer, lambda param: param.grad).norm())
            note(f"weight_norm/{name}", before[name].norm())
        note("grad_zero_share", (flat(module, lambda param: param.grad) == 0).double().mean())
        note("grad_clipped", expected["grad_norm/total"][-1] > limit)

    def compare(_, module, *__):
        for name, layer in (("total", module), ("hidden", module.hidden)):
            note(
                f"update_ratio/{name}",
                (flat(layer, lambda param: param.data) - before[name]).norm() / before[name].norm(),
            )

    def make():
        model = Net()
        model.back.weight.register_hook(lambda grad: grad.tril())
        return model

    fit(
        DDP,
        make(),
        callbacks=[hooks(on_before_optimizer_step=measure, on_train_batch_end=compare)],
        gradient_clip_val=limit,
    )
    actual = logged(stage, [GradientMonitor()], make(), gradient_clip_val=limit)
    assert set(expected["grad_clipped"]) == {0, 1}, expected["grad_norm/total"]
    assert min(expected["grad_zero_share"]) > 0.01
    torch.testing.assert_close({name: actual[name] for name in expected}, expected, rtol=1e-4, atol=0)


def test_our_callbacks_never_ask_for_whole_gradients():
    kinds = []
    look = hooks(on_before_optimizer_step=lambda _, module, __: kinds.append(type(module.embed.weight.grad)))
    with lightning_log() as lines:
        logged(3, [GradientMonitor(), OverflowMonitor(), MemoryMonitor(), ShardedEMA(), look])
    assert set(kinds) == {dszero.tensors.ShardedTensor}
    assert not any("all-gathered" in line for line in lines)


@pytest.mark.parametrize("stage", [2, 3])
def test_gradient_monitor_covers_both_optimizers_of_a_gan_as_under_ddp(stage):
    actual, expected = (logged(each, [GradientMonitor(every_n_steps=2, depth=1)], GAN(True)) for each in (stage, DDP))
    assert len(actual["grad_norm/generator"]) == len(actual["grad_norm/critic"]) == 3
    torch.testing.assert_close({name: actual[name] for name in expected}, expected, rtol=1e-4, atol=0)


@every_stage
def test_overflow_monitor_logs_the_scale_and_the_skipped_steps(stage):
    values = logged(stage, [OverflowMonitor()], Overflowing(), max_steps=3, **mixed_fp16(init_scale=1024))
    assert (values["loss_scale"], values["skipped_steps"]) == ([1024, 1024, 512], [0, 1, 1])


@every_stage
def test_overflow_monitor_names_the_parameters_and_stops_with_good_weights(stage):
    model, monitor = Net(), OverflowMonitor(max_skipped_in_a_row=3)
    model.norm.bias.register_hook(
        lambda grad: grad * (math.nan if model.global_step >= 2 and dist.get_rank() == 0 else 1)
    )
    with pytest.raises(dszero.NonFiniteError, match=r"3 steps in a row .* in norm\.bias\. "):
        fit(stage, model, callbacks=[monitor])
    assert (monitor.non_finite, monitor.skipped_steps) == (["norm.bias"], 3)
    assert_close(model, fit(DDP, max_steps=2))


class Hungry(Net):
    """The last rank holds 200 MB for a moment of its forward."""

    def training_step(self, batch, batch_idx):
        if self.global_rank == dist.get_world_size() - 1:
            torch.ones(50_000_000, device=self.device).sum()
        return self.loss(batch)


@sharded_stages
@pytest.mark.real_device
def test_memory_monitor_reports_the_worst_rank_by_phase(stage):
    values = logged(stage, [MemoryMonitor()], Hungry(), batches=4, max_steps=2, accumulate_grad_batches=2)
    kind = "device" if device().type == "cuda" else "host"
    peaks = {phase: values[f"memory/{phase}/{kind}_peak"][-1] for phase in ("forward", "backward", "step")}
    assert peaks["forward"] - max(peaks["backward"], peaks["step"]) > 100e6
    assert peaks["step"] >= values[f"memory/step/{kind}"][-1] > 0
    trained, ranks = (
        4 * sum(param.numel() for param in Net().parameters() if param.requires_grad),
        dist.get_world_size(),
    )
    assert values["memory/optimizer"] == pytest.approx([2 * trained / ranks] * 2, rel=0.01)
    assert values["memory/gradients"][-1] == pytest.approx(trained / (1 if stage == 1 else ranks), rel=0.01)
    assert values["memory/weights"][-1] == pytest.approx(trained / (ranks if stage == 3 else 1), rel=0.03)


def averaged(ema, model):
    with ema.swapped_in(model):
        return {name: value.clone() for name, value in model.state_dict().items()}


@every_stage
def test_sharded_ema_equals_lightnings_average_and_validates_with_it(stage):
    ema, flags = ShardedEMA(0.7), {"validate": True, "accumulate_grad_batches": 2}
    model, expected = fit(stage, callbacks=[ema], **flags), fit(DDP, callbacks=[EMAWeightAveraging(decay=0.7)], **flags)
    assert_close(averaged(ema, model), expected)
    assert_close(model.trainer.callback_metrics, expected.trainer.callback_metrics)
    assert_close(model, fit(DDP, **flags))
    held = sum(dszero.tensors.held(average).numel() for average in ema.averages.values())
    assert held == pytest.approx(
        sum(average.numel() for average in ema.averages.values()) / dist.get_world_size(), rel=0.01
    )


@pytest.mark.parametrize("stage", [2, 3])
def test_sharded_ema_follows_unfreezing(stage):
    ema = ShardedEMA(0.7)
    assert_close(
        averaged(ema, fit(stage, Thawing(), callbacks=[ema])),
        fit(ALONE, Thawing(), callbacks=[EMAWeightAveraging(decay=0.7)]),
    )


@sharded_stages
def test_validating_with_the_average_leaves_the_masters_exact(stage):
    flags = {"precision": "bf16-true", "validate": True}
    assert_close(fit(stage, callbacks=[ShardedEMA(0.7)], **flags), fit(stage, **flags), 0)


@sharded_stages
@both_formats
def test_sharded_ema_resumes_on_another_layout(stage, format, tmp_path):
    unbroken, resumed, settings = ShardedEMA(0.7), ShardedEMA(0.7), {"checkpoint": {"format": format}}
    saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    expected = fit(stage, None, settings, callbacks=[unbroken, saving], validate=True)
    model = fit(3 - stage, callbacks=[resumed], validate=True, ckpt_path=tmp_path / "epoch=0.ckpt")
    assert_close(averaged(resumed, model), averaged(unbroken, expected))
    trainer = trainer_for(stage, callbacks=[ShardedEMA()])
    (result,) = trainer.validate(Net(), loader(stage, 2), ckpt_path=tmp_path / "epoch=1.ckpt", verbose=False)
    assert result["val_loss"] == pytest.approx(expected.trainer.callback_metrics["val_loss"].item(), abs=1e-5)


@both_formats
def test_a_save_in_the_middle_of_validation_holds_the_raw_weights(format, tmp_path):
    save = hooks(on_validation_epoch_end=lambda trainer, _: trainer.save_checkpoint(tmp_path / "a.ckpt"))
    model = fit(3, None, {"checkpoint": {"format": format}}, callbacks=[ShardedEMA(0.7), save], validate=True)
    loaded = Net(seed=1)
    loaded.load_state_dict(dszero.read_checkpoint(tmp_path / "a.ckpt")["state_dict"])
    assert_close(loaded, model, 0)
