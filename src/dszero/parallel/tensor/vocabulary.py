"""Looks up embeddings and computes the cross-entropy when each rank has an equal part of the vocabulary."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dszero.state.gradients import once_differentiable
from dszero.state.unguarded import unguarded


class Lookup(TorchFunctionMode):
    """Replaces only the lookup in an embedding's forward, which a subclass may also scale or shift."""

    def __init__(self, weight: Tensor, group: dist.ProcessGroup, summed: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._weight = weight
        self._group = group
        self._summed = summed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.embedding or args[1] is not self._weight:
            return func(*args, **(kwargs or {}))
        with unguarded():
            size = len(self._weight)
            rows, is_own = _own_indices(args[0], size, self._group)
            padding = kwargs["padding_idx"]
            owner, padding = (None, None) if padding is None else divmod(padding % (size * self._group.size()), size)
            found = F.embedding(rows, self._weight, padding if owner == self._group.rank() else None)
            return once_differentiable(self._summed(found.where(is_own[..., None], 0)), "parallel.tensor")


def _own_indices(words: Tensor, size: int, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
    """Returns indices into this rank's `size` words, and which are meant. Bad ones stay bad, for torch to report."""
    indices = words - size * group.rank()
    is_own = (indices >= 0) & (indices < size)
    return indices.where(is_own | (words < 0) | (words >= size * group.size()), 0), is_own


def cross_entropy(
    shard: Tensor, target: Tensor, group: dist.ProcessGroup, ignore_index: int, reduction: str, smoothing: float
) -> Tensor:
    """Works as torch's on logits whose last dimension is sharded. It all-gathers three numbers for each token."""
    dtype = torch.float32 if torch.is_autocast_enabled(shard.device.type) and shard.itemsize < 4 else shard.dtype
    shard = shard.to(torch.promote_types(shard.dtype, torch.float32))
    counts = target != ignore_index
    indices, is_own = _own_indices(target.long().where(counts, 0), shard.shape[-1], group)
    own = [shard.logsumexp(-1), shard.gather(-1, indices[..., None])[..., 0].where(is_own, 0)]
    own += [shard.mean(-1)] if smoothing else []
    totals, chosen, *means = all_gathered(torch.stack(own)[..., None], -1, group)
    losses = totals.logsumexp(-1) - (1 - smoothing) * chosen.sum(-1) - sum(smoothing * each.mean(-1) for each in means)
    losses = losses.where(counts, 0)
    if reduction != "none":
        losses = losses.sum() if reduction == "sum" else losses.sum() / counts.sum()
    return losses.to(dtype)


def all_gathered(shard: Tensor, dim: int, group: dist.ProcessGroup) -> Tensor:
    """All ranks go on alike with the result, so its backward only takes this rank's part of the gradient."""
    own = shard.detach().contiguous()
    dist.all_gather(parts := [torch.empty_like(own) for _ in range(group.size())], own, group)
    parts[group.rank()] = shard
    return torch.cat(parts, dim)
