"""Averages gradients that do not pass through the engine's buckets."""

from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from dszero.distributed import ranks
from dszero.state.params.record import shape_of

_BUCKET_ELEMENTS = 2**23


@torch.no_grad()
def averaged(
    params: Sequence[Tensor], local: dict[Tensor, Tensor], device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each parameter with its mean gradient, a view of a bucket. Empties `local`, which may lack some."""
    for bucket in _buckets(params):
        flat = torch.cat([_flat(param, local, device) for param in bucket])
        if ranks.world_size() > 1:
            dist.all_reduce(flat.div_(ranks.world_size()))
        for param, part in zip(bucket, flat.split([shape_of(param).numel() for param in bucket]), strict=True):
            yield param, part.view(shape_of(param))


def used_anywhere(params: Sequence[Tensor], local: Mapping[Tensor, Tensor]) -> list[Tensor]:
    used = ranks.all_reduce_max([param in local for param in params]) if params else []
    return [param for param, is_used in zip(params, used, strict=True) if is_used]


def _flat(param: Tensor, local: dict[Tensor, Tensor], device: torch.device) -> Tensor:
    if param in local:
        return local.pop(param).reshape(-1)
    return torch.zeros(shape_of(param).numel(), dtype=param.dtype, device=device)


def _buckets(params: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    for dtype in dict.fromkeys(param.dtype for param in params):
        bucket: list[Tensor] = []
        size = 0
        for param in (param for param in params if param.dtype == dtype):
            if bucket and size + shape_of(param).numel() > _BUCKET_ELEMENTS:
                yield bucket
                bucket = []
                size = 0
            bucket.append(param)
            size += shape_of(param).numel()
        yield bucket
