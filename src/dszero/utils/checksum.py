"""A checksum of a tensor's values, computed on the tensor's device."""

import torch
from torch import Tensor

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


def checksum(block: Tensor, offset: int = 0) -> Tensor:
    """Returns a checksum weighted by position, counted from `offset`, so the checksums of a tensor's blocks add up."""
    position = torch.arange(offset + 1, offset + 1 + block.numel(), device=block.device) * _GOLDEN
    return (block.float().view(torch.int32) * (position ^ (position >> 29) | 1)).sum()
