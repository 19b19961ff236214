"""Gives an optimizer the sparse gradient of an embedding. The engine reduces it as a dense one."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from dszero.state.view import ShardView


def take_used_rows(view: ShardView, params: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """Returns the rows that any rank has used, for those of `params` that are sparse. Every rank must call this."""
    found = {}
    for param in filter(view.sparse_rows.__contains__, params):
        dist.all_reduce(view.sparse_rows[param], dist.ReduceOp.MAX)
        found[param] = view.sparse_rows[param].bool()
        view.sparse_rows[param].zero_()
    return found


def to_sparse(gradient: Tensor, used: Tensor) -> Tensor:
    """A used row counts even if its gradient is zero, since an optimizer then still decays its moments."""
    rows = (used.to(gradient.device) | gradient.any(1)).nonzero().T
    return torch.sparse_coo_tensor(rows, gradient[rows[0]], gradient.shape, is_coalesced=True, check_invariants=False)
