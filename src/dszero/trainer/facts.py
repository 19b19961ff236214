"""Reads the facts of a run off the Trainer, its loader and its model."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import CombinedLoader
from torch import nn

from dszero.config.memory import StateBytes
from dszero.config.resolve import Facts
from dszero.engine.cut import cut_of
from dszero.engine.gradients import parameters_of
from dszero.engine.mesh import Mesh
from dszero.engine.partition import shape_of
from dszero.engine.probe import Probes

DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
HALF_DTYPES = {"bf16-true": torch.bfloat16, "16-true": torch.float16}


def read_facts(trainer: Trainer, batch_size: int | None, mesh: Mesh) -> Facts:
    params = list(trainer.lightning_module.parameters())
    leading = next((param for param in params if param.requires_grad), params[0] if params else None)
    return Facts(
        ranks=mesh.replicas,
        sequence=mesh.sequence,
        device=trainer.strategy.root_device.type,
        precision=trainer.precision,
        dtype="fp32" if leading is None else DTYPE_NAMES.get(leading.dtype, "fp32"),
        parameters=sum(shape_of(param).numel() for param in params),
        training=trainer.state.fn == TrainerFn.FITTING,
        accumulation=trainer.accumulate_grad_batches,
        clip_value=trainer.gradient_clip_val or 0.0,
        clip_algorithm=getattr(trainer.gradient_clip_algorithm, "value", "norm"),
        batch_size=batch_size,
    )


def batch_size_of(loaders: Any) -> int | None:
    """A rank's batch, if the loaders tell it and agree on it."""
    combined = loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)
    sizes = {
        getattr(getattr(loader, "batch_sampler", None), "batch_size", getattr(loader, "batch_size", None))
        for loader in combined.flattened
    }
    size = sizes.pop() if len(sizes) == 1 else None
    return size if isinstance(size, int) else None


def weight_bytes(params: Iterable[nn.Parameter]) -> int:
    return sum(shape_of(param).numel() * param.element_size() for param in params)


def state_bytes(
    trainer: Trainer, probes: Probes, params: Sequence[nn.Parameter], in_pieces: bool = False
) -> StateBytes:
    """Unsharded, once every optimizer has stepped."""
    trained = [param for param in params if param.requires_grad]
    slots = {param: probes.slots(each) for each in trainer.optimizers for param in parameters_of(each)}
    sizes = {p: (cut.piece_shape if in_pieces and (cut := cut_of(p)) else shape_of(p)).numel() for p in params}
    return StateBytes(
        weights=sum(sizes[param] * param.element_size() for param in params),
        gradients=sum(sizes[param] * param.element_size() for param in trained),
        optimizer=sum(sizes[p] * 4 * (slots.get(p, 0) + (p.dtype != torch.float32)) for p in trained),
    )
