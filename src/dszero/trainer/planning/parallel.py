"""Turns a weightless copy of the module, and its batch, into one rank's share under the `parallel` setting."""

from collections.abc import Callable
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from dszero.engine.blocks import decoder_blocks
from dszero.engine.mesh import Mesh
from dszero.engine.sequence.decoder import decoders_in, sequence_problems
from dszero.engine.tensor.plan import HEAD, SHARED, Plan
from dszero.errors import raise_problems

_ALL_REDUCE = 2
_ALL_TO_ALLS_A_BLOCK = 8
"""Queries, keys, values and the result, in the forward and the backward."""


def keep_pieces(copy: nn.Module, size: int, make: Callable[[torch.Size, torch.dtype], Tensor]) -> int:
    """Returns how many times a step sends as much as a block's output."""
    plan = Plan.of(copy, Mesh(1, size, 0, tensor=size))
    for layer, style in plan.styles.items():
        if style == HEAD:
            layer.register_forward_hook(lambda _, __, output: torch.cat([output] * size, -1))
        for name, param in list(layer.named_parameters(recurse=False)):
            piece = make(plan.cut(layer, param).piece_shape, param.dtype)
            setattr(layer, name, nn.Parameter(piece, param.requires_grad))
    return _ALL_REDUCE * sum(style != SHARED for style in plan.styles.values())


def sequence_exchanges(copy: nn.Module, size: int) -> int:
    raise_problems(sequence_problems(copy, size))
    return _ALL_TO_ALLS_A_BLOCK * sum(len(decoder_blocks(model) or ()) for model in decoders_in(copy))


def part_of(batch: Any, size: int) -> Any:
    return apply_to_collection(batch, Tensor, lambda each: each.chunk(size, 1)[0] if each.ndim > 1 else each)
