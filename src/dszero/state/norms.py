"""Computes norms of sharded and full tensors."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from dszero.distributed import ranks
from dszero.state.owned_tensor import OwnedTensor
from dszero.state.sharded_tensor import ShardedTensor, local


@torch.no_grad()
def norms(tensors: Sequence[Tensor], order: float = 2) -> Tensor:
    """Returns each tensor's norm on every rank, with at most one collective. Order 0 counts non-zero elements."""
    if not order >= 0:
        raise ValueError(f"The order of a norm must be 0 or more, or inf; got {order}.")
    if not tensors:
        return torch.zeros(0)
    device = ranks.collective_device(tensors[0].device)
    tensors = [tensor.broadcast() if isinstance(tensor, OwnedTensor) else tensor for tensor in tensors]
    parts = [_dense(local(tensor).detach()) for tensor in tensors]
    # The inf norm of an empty shard is undefined.
    parts = [part if part.numel() else part.new_zeros(1) for part in parts]
    is_wide = any(part.dtype in (torch.float64, torch.complex128) for part in parts)
    dtype = torch.float64 if is_wide else torch.float32
    parts = [part.abs() if part.is_complex() else part for part in parts]
    each = [part.count_nonzero() for part in parts] if order == 0 else torch._foreach_norm(parts, order, dtype=dtype)
    result = torch.stack([norm.to(each[0].device) for norm in each]).to(device, torch.float64)

    sharded = [isinstance(tensor, ShardedTensor) for tensor in tensors]
    if any(sharded) and ranks.world_size() > 1:
        rank = ranks.rank()
        repeated = [each.split.is_duplicate(rank) if isinstance(each, ShardedTensor) else rank > 0 for each in tensors]
        if any(repeated):  # Replicated shards count only once.
            result.masked_fill_(torch.tensor(repeated).to(device, non_blocking=True), 0)
        if order == math.inf:
            result.nan_to_num_(nan=math.inf, posinf=math.inf)  # A MAX all-reduce would drop NaN.
            dist.all_reduce(result, dist.ReduceOp.MAX)
        else:
            power = order or 1
            dist.all_reduce(result.pow_(power))
            result.pow_(1 / power)
    return result.to(dtype)


def total_norm(tensors: Sequence[Tensor], order: float = 2) -> Tensor:
    """Returns the norm over all elements of all `tensors`."""
    each = norms(tensors, order)
    if order == 0 or not tensors:
        return each.sum()
    return torch.linalg.vector_norm(each.double(), order).to(each.dtype)


def _dense(tensor: Tensor) -> Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else tensor
