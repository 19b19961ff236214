"""The Trainer of `pytorch_lightning`, with that package's modules, callbacks and plugins."""

import pytest
import pytorch_lightning as pl
import torch.distributed as dist

import dszero
from tests.support.pipelines import Chain, needs_a_device_a_rank
from tests.support.ranks import devices
from tests.support.training import DDP, QUIET, assert_close, both_formats, every_stage, loader

pytestmark = [pytest.mark.ranks]


class Other(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Chain()

    def training_step(self, batch, batch_idx):
        return self.net.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.net.loss(batch), sync_dist=True)

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0])

    def pipeline_layers(self):
        return self.net.pipeline_layers()

    def configure_optimizers(self):
        return self.net.configure_optimizers()


class Masking(pl.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.net.hidden.weight.grad[::2] = 0


def trainer_for(stage, settings=None, kind=dszero.pytorch_lightning.DSZeroStrategy, **flags):
    options = {"parallel_devices": devices(dist.get_world_size())}
    if stage == DDP:
        strategy = pl.strategies.DDPStrategy(find_unused_parameters=True, **options)
    else:
        strategy = kind(stage=stage, **options, **(settings or {}))
    return pl.Trainer(strategy=strategy, devices=1, **{**QUIET, "max_epochs": 2, **flags})


def lifecycle(stage, folder, settings=None):
    def fitted(epochs, ckpt_path=None):
        saving = pl.callbacks.ModelCheckpoint(folder, "{epoch}", monitor="val_loss", save_top_k=-1)
        callbacks = [saving, Masking(), dszero.callbacks.ShardedEMA(0.5), pl.callbacks.EarlyStopping("val_loss")]
        flags = {"enable_checkpointing": True, "gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
        trainer = trainer_for(stage, settings, callbacks=callbacks, max_epochs=epochs, **flags)
        trainer.fit(module := Other(), loader(stage), loader(stage, 2), ckpt_path=ckpt_path)
        return trainer, module

    fitted(1)
    trainer, module = fitted(2, folder / "epoch=0.ckpt")
    return module.state_dict(), dict(trainer.callback_metrics), trainer.predict(module, loader(stage, 1))


@every_stage
@both_formats
def test_it_fits_resumes_and_predicts_as_under_ddp(stage, format, tmp_path):
    actual = lifecycle(stage, tmp_path / "ours", {"checkpoint": {"format": format}})
    assert_close(actual, lifecycle(DDP, tmp_path / "ddp"))


def fitted(trainer, data):
    trainer.fit(module := Other(), data)
    return module


@pytest.mark.parametrize(
    ("stage", "settings", "precision", "tolerance"),
    [
        ("auto", None, "32-true", 1e-5),
        (3, {"activation_checkpointing": ["Linear"]}, "32-true", 1e-5),
        (2, None, "bf16-mixed", 2e-2),
    ],
)
def test_the_strategy_of_the_other_package_serves_too(stage, settings, precision, tolerance):
    trainer = trainer_for(stage, settings, dszero.DSZeroStrategy, precision=precision)
    assert isinstance(trainer.strategy, pl.strategies.DDPStrategy)
    assert_close(fitted(trainer, loader(stage)), fitted(trainer_for(DDP, precision=precision), loader(DDP)), tolerance)


@needs_a_device_a_rank
@pytest.mark.ranks(2)
def test_a_pipeline():
    actual = fitted(trainer_for(1, {"pipeline": {"stages": 2}}, use_distributed_sampler=False), loader("alone"))
    alone = pl.Trainer(strategy=pl.strategies.SingleDeviceStrategy(devices(2)[dist.get_rank()]), max_epochs=2, **QUIET)
    assert_close(actual, fitted(alone, loader("alone")))


def test_a_subclass_of_the_other_packages_strategy_is_told_what_to_derive_from():
    class Own(dszero.DSZeroStrategy):
        pass

    with pytest.raises(dszero.ConfigError, match=r"dszero\.pytorch_lightning\.DSZeroStrategy"):
        trainer_for(2, kind=Own)
