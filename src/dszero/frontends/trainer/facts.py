"""Reads the facts of a run off the Trainer, its loader and its model."""

from collections.abc import Collection
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import CombinedLoader
from torch import nn

from dszero.config.resolve import Facts
from dszero.distributed.dims import ParallelDims
from dszero.state.params.zero3 import shape_of

DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
HALF_DTYPES = {"bf16-true": torch.bfloat16, "16-true": torch.float16}


def read_facts(
    trainer: Trainer, batch_size: int | None, dims: ParallelDims, leaves: Collection[nn.Module] = ()
) -> Facts:
    """`leaves` are the modules that stage 3 gathers as one."""
    params = list(trainer.lightning_module.parameters())
    leading = next((param for param in params if param.requires_grad), params[0] if params else None)
    return Facts(
        ranks=dims.dp,
        sequence=dims.sp,
        device=trainer.strategy.root_device.type,
        precision=trainer.precision,
        dtype="fp32" if leading is None else DTYPE_NAMES.get(leading.dtype, "fp32"),
        parameters=sum(shape_of(param).numel() for param in params),
        largest=max(
            sum(shape_of(param).numel() for param in each.parameters(recurse=each in leaves))
            for each in trainer.lightning_module.modules()
        ),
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
