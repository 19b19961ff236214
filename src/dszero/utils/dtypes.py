"""Maps between floating-point dtypes and their names."""

from collections.abc import Iterable

import torch
from torch import Tensor

DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
HALF_DTYPES = {"bf16-true": torch.bfloat16, "16-true": torch.float16}


def master_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which an optimizer steps a weight of `dtype`."""
    return torch.float32 if dtype in HALF_DTYPES.values() else dtype


def has_master(param: Tensor) -> bool:
    return param.dtype != master_dtype(param.dtype)


def leading_dtype(sizes: Iterable[tuple[torch.dtype, int]]) -> torch.dtype:
    """Returns the dtype that the engine runs in: of those it supports, the one with the most elements."""
    totals = dict.fromkeys(DTYPE_NAMES, 0)
    for dtype, size in sizes:
        if dtype in totals:
            totals[dtype] += size
    return max(totals, key=totals.__getitem__)
