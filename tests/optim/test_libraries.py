"""The optimizers of torch and of other libraries, unchanged, equal DDP."""

import importlib

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import optim

from dszero.recipes import MuonWithAdamW
from dszero.state.optim.sharding import sharding_of, slots
from tests.support.optimizers import SMALL_BUCKETS, Stack, held_bytes, most_held
from tests.support.training import (
    DDP,
    assert_close,
    assert_trains_as,
    both_formats,
    fit,
    loader,
    sharded_stages,
    trainer_for,
)


def of(path, **options):
    package, _, name = path.rpartition(".")
    return lambda model: getattr(importlib.import_module(package), name)(model.groups(), **options)


def lookahead(model):
    from pytorch_optimizer import Lookahead

    return Lookahead(optim.AdamW(model.groups(), lr=0.01, eps=1e-2), k=2)


def galore(model):
    from pytorch_optimizer import GaLore

    matrices, others = model.groups()
    low_rank = {"rank": 4, "update_proj_gap": 2, "scale": 1.0, "projection_type": "std"}
    return GaLore([matrices | low_rank, others], lr=0.01)


NAMED = {
    "Muon": ("tensor", lambda model: optim.Muon(model.matrices(), lr=0.02)),
    "Muon with AdamW": ("tensor", lambda model: MuonWithAdamW(model.groups(), lr=0.01, eps=1e-2)),
    "the library's Muon": ("tensor", of("pytorch_optimizer.Muon", adamw_eps=1e-2)),
    "Adafactor": ("tensor", of("torch.optim.Adafactor")),
    "Hugging Face's Adafactor": ("tensor", of("transformers.optimization.Adafactor")),
    "SOAP": ("tensor", of("pytorch_optimizer.SOAP", precondition_frequency=2)),
    "Shampoo": ("tensor", of("pytorch_optimizer.Shampoo", lr=0.01)),
    "scalable Shampoo": ("tensor", of("pytorch_optimizer.ScalableShampoo", lr=0.01, start_preconditioning_step=2)),
    "LAMB": ("tensor", of("pytorch_optimizer.Lamb", lr=0.01)),
    "LARS": ("tensor", of("pytorch_optimizer.LARS", lr=1.0)),
    "CAME": ("tensor", of("came_pytorch.CAME", lr=0.01)),
    "GaLore": ("tensor", galore),
    "Lookahead": ("tensor", lookahead),
    "bitsandbytes": ("tensor", of("bitsandbytes.optim.Adam8bit", lr=0.01)),
    "torchao": ("tensor", of("torchao.optim.Adam8bit", lr=0.01)),
    "schedule-free": ("elementwise", of("schedulefree.AdamWScheduleFree", lr=0.01, eps=1e-2)),
    "the library's schedule-free": ("tensor", of("pytorch_optimizer.ScheduleFreeAdamW", lr=0.01)),
    "LAMB with a global norm": ("replicated", of("pytorch_optimizer.Lamb", lr=0.01, pre_norm=True, max_grad_norm=0.1)),
    "Prodigy": ("replicated", of("prodigyopt.Prodigy", d0=1e-3)),
    "D-Adaptation": ("replicated", of("dadaptation.DAdaptAdam", d0=1e-3)),
}
MARKS = {
    "torchao": [pytest.mark.compiles, pytest.mark.slow],
    # Its CUDA kernels, and objects that torch loads to the host and leaves there.
    **dict.fromkeys(["bitsandbytes", "GaLore", "scalable Shampoo"], (pytest.mark.real_device,)),
}
named = pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in NAMED])


class ToTheHost(TorchCheckpointIO):
    """Lightning's default `map_location` is a function, with which torch cannot load a tensor subclass."""

    def load_checkpoint(self, path, weights_only=None):
        return super().load_checkpoint(path, "cpu", weights_only)


def maker(name):
    return lambda: Stack(NAMED[name][1])


@pytest.mark.ranks(2)
@sharded_stages
@named
def test_a_named_optimizer_equals_ddp_with_its_state_sharded(stage, name):
    actual, expected = assert_trains_as(DDP, stage, maker(name), SMALL_BUCKETS, validate=True)
    (ours,), (theirs,) = actual.trainer.optimizers, expected.trainer.optimizers
    assert sharding_of(ours, "auto").way == NAMED[name][0]
    if NAMED[name][0] == "tensor" and not hasattr(ours, "eval"):
        assert most_held(ours) < 0.7 * held_bytes(theirs)


@pytest.mark.ranks(2)
@both_formats
@named
def test_a_named_optimizer_resumes_as_under_ddp(format, name, tmp_path):
    def saved(stage, settings=None):
        saving = ModelCheckpoint(tmp_path / str(stage), "{epoch}", save_top_k=-1)
        fit(stage, maker(name)(), settings, callbacks=[saving], max_epochs=1)
        return tmp_path / str(stage) / "epoch=0.ckpt"

    def resumed(stage, path):
        model, has_objects = maker(name)(), name in ("GaLore", "scalable Shampoo")
        trainer = trainer_for(stage, plugins=[ToTheHost()] * (stage == DDP))
        trainer.fit(model, loader(stage), ckpt_path=path, weights_only=not has_objects)
        return model

    ours, theirs = saved(3, {"checkpoint": {"format": format}}), saved(DDP)
    expected = resumed(DDP, theirs)
    assert_close(resumed(2, ours), expected)
    assert_close(resumed(DDP, ours) if format == "full" else resumed(3, theirs), expected)


@pytest.mark.parametrize("name", ["Muon with AdamW", "Adafactor", "SOAP", "Shampoo", "LARS", "CAME", "Lookahead"])
def test_the_size_of_the_state_is_predicted(name):
    model = maker(name)()
    optimizer = model.configure_optimizers()
    model.loss((torch.arange(4), torch.arange(4))).backward()
    optimizer.step()
    predicted = sum(4 * count * param.numel() for param, count in slots(optimizer).items())
    assert predicted == pytest.approx(held_bytes(optimizer), rel=0.05)
