"""Training on any mesh, against one device that takes the data-parallel ranks' batches together."""

import math

import pytest
import torch
import torch.distributed as dist
from omegaconf import OmegaConf
from torch.utils.data import DataLoader, DistributedSampler

import dszero
from tests.support import oracles
from tests.support.decoders import WORDS, Decoder, tiny
from tests.support.parallel import GATHERING, mixtral
from tests.support.pipelines import needs_a_device_a_rank
from tests.support.training import ALONE, assert_close, hooks, trainer_for

ROWS = 8


def parsed(mesh):
    """`mesh` is overrides, with the axes under `parallel` by their own names: "stage=1 tensor=2 pipeline.stages=2"."""
    paths = [each if "." in each or each.startswith("stage=") else f"parallel.{each}" for each in mesh.split()]
    settings = OmegaConf.to_container(OmegaConf.from_dotlist(paths))
    if "compile" in settings:
        settings["compile"]["backend"] = "aot_eager"
    return settings.pop("stage"), settings


class Logging(Decoder):
    def training_step(self, batch):
        loss = self.model(input_ids=batch, labels=batch, use_cache=False).loss
        self.log("mean", loss, sync_dist=True, batch_size=len(batch))
        return loss

    def validation_step(self, batch):
        self.training_step(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-2, fused=True)


def dense():
    return Logging(tiny("llama", num_hidden_layers=4))


def sparse():
    return mixtral(Logging, output_router_logits=False)


def on(count, *names, exhaustive=False):
    """The cases of a test that runs each of these meshes on `count` ranks."""

    def marks(mesh):
        yield pytest.mark.ranks(count)
        yield from [pytest.mark.compiles] * ("compile" in mesh)
        yield from [pytest.mark.exhaustive] * exhaustive
        yield from [needs_a_device_a_rank] * ("pipeline" in mesh)

    return [pytest.param(mesh, marks=list(marks(mesh)), id=f"{count}-{mesh.replace(' ', '-')}") for mesh in names]


def model_for(mesh):
    return sparse if "expert" in mesh else dense


def train(mesh, model, settings=None, ckpt_path=None, rows=5 * ROWS, **flags):
    """An epoch has two whole accumulation windows and a short one."""
    stage, own = parsed(mesh) if "=" in mesh else (mesh, {})
    own |= {"deepspeed": GATHERING} if stage == 3 and "compile" not in own else {}
    flags = {"max_epochs": 1, "gradient_clip_val": 0.5, "accumulate_grad_batches": 2, "limit_val_batches": 1, **flags}
    trainer = trainer_for(stage, own | (settings or {}), use_distributed_sampler=False, **flags)
    sharers = math.prod(own.get("parallel", {}).get(axis, 1) for axis in ("tensor", "sequence"))
    count = 1 if mesh == ALONE else dist.get_world_size() // sharers // own.get("pipeline", {}).get("stages", 1)
    data = torch.randint(3, WORDS, (rows, 8), generator=torch.Generator().manual_seed(5))
    sizes = {"tensor": 1, "expert": 1, **own.get("parallel", {})}
    place = dist.get_rank() // sharers // sizes["expert"] * sizes["expert"]
    place += dist.get_rank() // sizes["tensor"] % sizes["expert"]
    sampler = DistributedSampler(data, count, place % count, shuffle=False)
    loader = DataLoader(data, ROWS // count, sampler=sampler)
    trainer.fit(model, loader, loader, ckpt_path=ckpt_path)
    return model


def observed(mesh, make, settings=None, callbacks=list, **flags):
    """The model after a run. Its buffer `seen` has each step's gradient norm and logged loss."""
    seen = []

    def note(trainer, module, _):
        plain = [param.grad for param in module.parameters() if mesh == ALONE and param.grad is not None]
        seen.append(torch.nn.utils.get_total_norm(plain) if plain else dszero.tensors.norm(module))

    def log(trainer, *_):
        seen.append(trainer.callback_metrics["mean"])

    notes = hooks(on_before_optimizer_step=note, on_train_batch_end=log, on_validation_end=log)
    settings = {"gather_gradients": False, **(settings or {})}
    model = train(mesh, make(), settings, callbacks=[notes, *callbacks()], **flags)
    model.register_buffer("seen", torch.stack([each.cpu() for each in seen]))
    return model


def assert_trains_right(mesh, make=None, settings=None, callbacks=list, extra=list, **flags):
    """`extra` makes callbacks that only dszero's run gets."""
    make = make or model_for(mesh)
    recipe = make, callbacks, *flags.items()
    expected = oracles.once(lambda: observed(ALONE, make, None, callbacks, **flags), "mesh", *recipe)
    assert max((value - expected.state_dict()[name]).abs().max() for name, value in make().state_dict().items()) > 1e-3
    assert_close(observed(mesh, make, settings, lambda: [*callbacks(), *extra()], **flags), expected)
