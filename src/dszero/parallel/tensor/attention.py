"""Runs `nn.MultiheadAttention` on this rank's heads. torch's own forward needs square projections."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from dszero.parallel.tensor.vocabulary import all_gathered
from dszero.state.gradients import once_differentiable
from dszero.state.unguarded import unguarded
from dszero.utils.rng import own_stream


def attend(
    layer: Any,
    group: dist.ProcessGroup,
    summing: Callable[[Tensor], Tensor],
    summed: Callable[[Tensor, Tensor | None], Tensor],
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    if is_causal and attn_mask is None:
        raise RuntimeError("nn.MultiheadAttention needs attn_mask with is_causal, which is only a hint.")
    is_batched = query.ndim == 3

    def entered(whole: Tensor) -> Tensor:
        return summing(whole) if whole.requires_grad else whole  # A mask may be learned too.

    def column(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return once_differentiable(F.linear(entered(features), weight, bias), "parallel.tensor")

    def heads(features: Tensor) -> Tensor:
        features = features[None] if not is_batched else features if layer.batch_first else features.transpose(0, 1)
        return features.unflatten(-1, (-1, layer.head_dim)).transpose(1, 2)

    # Reading them first lets ZeRO-3 all-gather those of `out_proj`, whose forward is not called.
    weight, bias, out_weight, out_bias = (
        layer.in_proj_weight,
        layer.in_proj_bias,
        layer.out_proj.weight,
        layer.out_proj.bias,
    )
    with unguarded():
        if query is key is value:
            projected = column(query, weight, bias).chunk(3, -1)
        else:
            biases = [None] * 3 if bias is None else bias.chunk(3)
            projected = tuple(map(column, (query, key, value), weight.chunk(3), biases))
        q, k, v = map(heads, projected)
        is_causal = is_causal and key_padding_mask is None and not need_weights
        masks = [] if attn_mask is None or is_causal else [_of_own_heads(entered(attn_mask), layer.num_heads, group)]
        masks += [] if key_padding_mask is None else [entered(key_padding_mask).view(len(q), 1, 1, -1)]
        mask = functools.reduce(torch.add, (_additive(each, q.dtype) for each in masks)) if masks else None
        rate = layer.dropout * layer.training
        weights = None
        with own_stream(q.device, group.rank()):
            if need_weights:
                scores = q @ k.mT / math.sqrt(layer.head_dim)
                weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), rate)
                attended = weights @ v
            else:
                attended = F.scaled_dot_product_attention(q, k, v, mask, rate, is_causal)
        output = summed(F.linear(attended.transpose(1, 2).flatten(2), out_weight), out_bias)
    if weights is not None:
        weights = all_gathered(weights, 1, group)
        weights = weights.mean(1) if average_attn_weights else weights
    if not is_batched:
        return output[0], None if weights is None else weights[0]
    return output if layer.batch_first else output.transpose(0, 1).contiguous(), weights


def _of_own_heads(mask: Tensor, heads: int, group: dist.ProcessGroup) -> Tensor:
    return mask if mask.ndim == 2 else mask.unflatten(0, (-1, heads)).chunk(group.size(), 1)[group.rank()]


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return mask.to(dtype) if mask.is_floating_point() else torch.where(mask, -math.inf, 0.0).to(dtype)
