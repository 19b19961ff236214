"""A pipeline's checkpoint is that of the user's own module."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import dszero
from tests.pipeline.test_parity import WithBatchNorm
from tests.support.pipelines import Chain, fit_as, needs_a_device_a_rank, piped
from tests.support.training import ALONE, DDP, assert_close, both_formats

pytestmark = needs_a_device_a_rank


def one_more_epoch(layout, checkpoint, source, target, epoch):
    model = fit_as(layout, Chain(seed=epoch), {"checkpoint": checkpoint}, ckpt_path=source, max_epochs=epoch + 1)
    model.trainer.save_checkpoint(target, weights_only=False)
    return model.state_dict()


def unbroken(epochs):
    return fit_as(ALONE, Chain(), max_epochs=epochs).state_dict()


@both_formats
@pytest.mark.slow
def test_a_run_moves_between_pipelines_zero_3_and_ddp(on_ranks, tmp_path, format):
    runs = [(2, DDP), (2, piped()), (4, piped(4)), (2, 3), (4, piped(2, 0)), (4, piped(2, 1)), (2, DDP)]
    for epoch, (ranks, layout) in enumerate(runs):
        source, target = tmp_path / f"{epoch}.ckpt" if epoch else None, tmp_path / f"{epoch + 1}.ckpt"
        checkpoint = {"format": "full" if epoch == len(runs) - 2 else format}  # DDP reads only full files.
        states = on_ranks(ranks, one_more_epoch, layout, checkpoint, source, target, epoch)
    assert_close(states[0], on_ranks(2, unbroken, len(runs))[0])


def save_in_mid_run(path, checkpoint):
    model = WithBatchNorm()
    model.embed.requires_grad_(False)
    save = ModelCheckpoint(path.parent, path.stem)
    fit_as(piped(micro_batches=1), model, {"checkpoint": checkpoint}, callbacks=[save], max_epochs=1)
    return model.state_dict()


@both_formats
def test_a_save_in_mid_run_has_every_stages_weights_and_buffers(on_ranks, tmp_path, format):
    checkpoint = {"format": format, "async_save": True, "exclude_frozen": True}
    expected, _ = on_ranks(2, save_in_mid_run, tmp_path / "model.ckpt", checkpoint)
    saved = dszero.read_checkpoint(tmp_path / "model.ckpt")["state_dict"]
    assert saved["blocks.3.1.num_batches_tracked"] == 3
    del expected["embed.weight"]
    assert_close({name: torch.as_tensor(value).clone() for name, value in saved.items()}, dict(expected), 0)
