"""The facts about a model that DeepSpeed's config is resolved from."""

import dataclasses
from collections.abc import Collection

import torch
from torch import nn

from dszero.config.resolve import Facts
from dszero.parallel.context import Context
from dszero.state.params.record import shape_of
from dszero.utils.dtypes import DTYPE_NAMES, leading_dtype


def with_model_facts(of_the_loop: Facts, context: Context, leaves: Collection[nn.Module]) -> Facts:
    """`leaves` are the ZeRO-3 leaf modules."""
    module = context.view.module
    params = list(module.parameters())
    gathered_together = (each.parameters(recurse=each in leaves) for each in module.modules())
    return dataclasses.replace(
        of_the_loop,
        ranks=context.dims.dp,
        sequence=context.dims.sp,
        replicas=context.dims.dp_replicate,
        device=context.device.type,
        dtype=DTYPE_NAMES[engine_dtype(module)],
        has_complex=any(param.is_complex() for param in params),
        parameters=sum(shape_of(param).numel() for param in params),
        largest=max(sum(shape_of(param).numel() for param in each) for each in gathered_together),
        training=context.training,
    )


def engine_dtype(module: nn.Module) -> torch.dtype:
    params = [param for param in module.parameters() if param.requires_grad] or list(module.parameters())
    return leading_dtype((param.dtype, shape_of(param).numel()) for param in params)
