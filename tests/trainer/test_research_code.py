"""Hooks, callbacks and training schemes that were written for DDP."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import callbacks as stock
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import grad_norm
from lightning.pytorch.utilities.model_summary import summarize
from torch import nn

import dszero
from tests.support.training import (
    ALONE,
    DDP,
    WIDTH,
    WORDS,
    Net,
    Recorder,
    assert_close,
    assert_trains_as,
    both_formats,
    every_stage,
    fit,
    hooks,
    lightning_log,
    loader,
    sharded_stages,
    trainer_for,
)

pytestmark = [pytest.mark.ranks]


class Masking(Net):
    def on_before_optimizer_step(self, optimizer):
        self.norms = grad_norm(self, 2)
        self.embed.weight.grad[::3] = 0
        self.hidden.weight.grad = self.hidden.weight.grad / self.hidden.weight.norm()
        self.back.bias.grad = None


class OwnClipping(Net):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        nn.utils.clip_grad_norm_(self.hidden.parameters(), 0.01)
        self.clip_gradients(optimizer, 0.1, "norm")


class AfterBackward(Net):
    def on_after_backward(self):
        self.embed.weight.grad /= self.embed.weight.grad.norm()


class ManualClipping(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)
        self.optimizers().step()


@every_stage
def test_a_hook_sees_whole_gradients_and_its_edits_count(stage):
    with lightning_log() as lines:
        actual, expected = assert_trains_as(DDP, stage, Masking, accumulate_grad_batches=2, gradient_clip_val=0.2)
    assert_close(actual.norms, expected.norms)
    costs = [line for line in lines if "Masking.on_before_optimizer_step" in line and "KiB" in line]
    assert len(costs) == (stage > 0 and dist.get_rank() == 0)


@sharded_stages
@pytest.mark.parametrize("kind", [OwnClipping, AfterBackward])
def test_other_hooks_on_gradients(stage, kind):
    assert_trains_as(DDP, stage, kind)


@sharded_stages
@pytest.mark.parametrize("gathers", [True, "auto"])
def test_code_outside_hooks_can_read_gradients(stage, gathers):
    assert_trains_as(DDP, stage, ManualClipping, {"gather_gradients": gathers})


class Thawing(Net):
    """Unfreezes a layer and gives it a group, then freezes another."""

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.frozen.requires_grad_(True)
            self.optimizers().add_param_group({"params": list(self.frozen.parameters()), "lr": 0.03})
            self.hidden.requires_grad_(False)


class ThawingInPlace(Net):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-2)

    def on_train_batch_start(self, batch, batch_idx):
        self.frozen.requires_grad_(self.global_step >= 2)
        self.embed.requires_grad_(self.global_step != 3)


class WithBackbone(Net):
    @property
    def backbone(self):
        return nn.ModuleList([self.embed, self.hidden])


class Stages(stock.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch in (1, 2):
            self.unfreeze_and_add_param_group(module.backbone[epoch - 1], optimizer, lr=0.02)


FINETUNING = {
    "add_param_group": (Thawing, list),
    "requires_grad": (ThawingInPlace, list),
    "BaseFinetuning": (WithBackbone, lambda: [Stages()]),
    "BackboneFinetuning": (WithBackbone, lambda: [stock.BackboneFinetuning(1, backbone_initial_lr=0.004)]),
}


@every_stage
@pytest.mark.parametrize("scheme", FINETUNING)
def test_freezing_and_unfreezing_in_mid_run_and_resuming_it(stage, scheme, tmp_path):
    make, callbacks = FINETUNING[scheme]
    saving = stock.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    # After unfreezing, DDP's own ranks drift apart.
    expected = fit(ALONE, make(), callbacks=callbacks(), max_epochs=3)
    assert_close(fit(stage, make(), callbacks=[*callbacks(), saving], max_epochs=3), expected)
    resumed = fit(3 - stage, make(), callbacks=callbacks(), max_epochs=3, ckpt_path=tmp_path / "epoch=1.ckpt")
    assert_close(resumed, expected)


class GAN(L.LightningModule):
    def __init__(self, toggles):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization, self.toggles = False, toggles
        self.generator = nn.Sequential(nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, 331))
        self.critic = nn.Sequential(nn.Linear(331, 307), nn.Tanh(), nn.Linear(307, 1))
        self.teacher = nn.Embedding(WORDS, 331).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        def generator_loss():
            return nn.functional.softplus(-self.critic(self.generator(batch[0]))).mean()

        def critic_loss():
            fake, real = self.critic(self.generator(batch[0]).detach()), self.critic(self.teacher(batch[1]))
            return (nn.functional.softplus(fake) + nn.functional.softplus(-real)).mean()

        for optimizer, loss in zip(self.optimizers(), (generator_loss, critic_loss), strict=True):
            if self.toggles:
                self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss())
            self.clip_gradients(optimizer, 0.3, "norm")
            optimizer.step()
            if self.toggles:
                self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        groups = [{"params": self.generator[0].parameters(), "lr": 0.1}, {"params": self.generator[1].parameters()}]
        return torch.optim.Adam(groups, 0.01, eps=1e-2), torch.optim.SGD(self.critic.parameters(), 0.1, momentum=0.9)


@every_stage
@pytest.mark.parametrize(("toggles", "format"), [(True, "full"), (False, "sharded")])
def test_a_gan_trains_and_resumes(stage, toggles, format, tmp_path):
    saving = stock.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    expected = fit(DDP, GAN(toggles))
    model = fit(stage, GAN(toggles), {"checkpoint": {"format": format}}, callbacks=[saving])
    assert model.global_step == expected.global_step == 12
    assert_close(model, expected)
    assert_close(fit(3 - stage, GAN(toggles), ckpt_path=tmp_path / "epoch=0.ckpt"), expected)


class Adapted(Net):
    def __init__(self, seed=0):
        import peft

        super().__init__(seed)
        peft.inject_adapter_in_model(peft.LoraConfig(r=3, target_modules=["hidden", "back"]), self)


@sharded_stages
@both_formats
def test_lora_keeps_state_for_the_adapter_alone_and_saves_only_that(stage, format, tmp_path):
    settings, path = {"checkpoint": {"format": format, "exclude_frozen": True}}, tmp_path / "lora.ckpt"
    model = fit(stage, Adapted(), settings, max_epochs=1)
    model.trainer.save_checkpoint(path)
    assert len(model.trainer.optimizers[0].state) == 4
    assert all("lora_" in name for name in dszero.read_checkpoint(path)["state_dict"])
    assert_close(fit(4 - stage, Adapted(), ckpt_path=path), fit(DDP, Adapted()))
    with pytest.raises(dszero.CheckpointError, match=r"leaves out frozen weights.*embed\.weight"):
        fit(stage, Adapted(seed=1), ckpt_path=path)


class Tunable(Net):
    lr = 0.01

    def configure_optimizers(self):
        return torch.optim.AdamW(self.groups()[:1], self.lr, eps=1e-2)


@every_stage
def test_lr_find_gives_the_same_curve_and_restores_the_model(stage, tmp_path):
    def find(strategy):
        model, trainer = Tunable(), trainer_for(strategy, default_root_dir=tmp_path)
        finder = Tuner(trainer).lr_find(model, loader(strategy), min_lr=1e-4, max_lr=0.03, num_training=15)
        assert_close(model, Tunable(), 0)
        trainer.fit(model, loader(strategy))
        return finder.results, model.lr, model.state_dict()

    assert_close(find(stage), find(DDP))
    assert not list(tmp_path.iterdir())


@sharded_stages
def test_monitors_early_stopping_and_the_summary(stage):
    def run(strategy):
        logger, model, counts = Recorder(), Net(), []
        model.flops_per_batch, model.example_input_array = 1000, torch.arange(3)
        callbacks = [
            stock.LearningRateMonitor("step", log_momentum=True),
            stock.ThroughputMonitor(lambda batch: len(batch[0])),
            stock.EarlyStopping("val_loss", mode="max", patience=1),
            hooks(on_train_epoch_end=lambda _, module: counts.append(summarize(module).param_nums)),
        ]
        flags = {"max_epochs": 9, "logger": logger, "log_every_n_steps": 1, "enable_model_summary": True}
        fit(strategy, model, validate=True, callbacks=callbacks, **flags)
        return (
            model.current_epoch,
            counts,
            {k: v for k, v in logger.values.items() if "lr" in k or k.endswith("samples")},
        )

    actual, expected = run(stage), run(DDP)
    assert actual == expected and expected[0] == 2


AVERAGING = {
    "WeightAveraging": stock.WeightAveraging,
    "EMAWeightAveraging": lambda: stock.EMAWeightAveraging(decay=0.7),
    "StochasticWeightAveraging": lambda: stock.StochasticWeightAveraging(0.02, swa_epoch_start=1, annealing_epochs=2),
}


@pytest.mark.parametrize(("stage", "format"), [(0, "full"), (1, "sharded"), (2, "full")])
@pytest.mark.parametrize("name", AVERAGING)
def test_lightnings_weight_averaging_is_saved_and_resumed(stage, format, name, tmp_path):
    def run(strategy, folder):
        saving, settings = stock.ModelCheckpoint(folder, "{epoch}", save_top_k=-1), {"checkpoint": {"format": format}}
        flags = {"max_epochs": 3, "validate": True}
        unbroken = fit(strategy, None, settings, callbacks=[AVERAGING[name](), saving], **flags)
        path = folder / "epoch=1.ckpt"
        resumed, trainer = Net(), trainer_for(strategy, callbacks=[AVERAGING[name]()], max_epochs=3)
        trainer.fit(resumed, loader(strategy), loader(strategy, 2), ckpt_path=path, weights_only=False)
        saved = dict(dszero.read_checkpoint(path, weights_only=False)["state_dict"])
        return unbroken.state_dict(), resumed.state_dict(), {name: value.clone() for name, value in saved.items()}

    assert_close(run(stage, tmp_path / "ours"), run(DDP, tmp_path / "ddp"))
