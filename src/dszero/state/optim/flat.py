"""Reshards one parameter's element-wise optimizer state into flat shards."""

from typing import Any

import torch
from torch import Tensor

from dszero.state.flat_shard import FlatShardSpec
from dszero.state.sharded_tensor import ShardedTensor, resharded
from dszero.utils.deferred import DeferredTensor
from dszero.utils.dtypes import master_dtype

State = dict[str, Any]

# For a scalar parameter, shape alone cannot tell these counters from per-element state.
_COUNTERS = {"step", "mu_product", "eta", "mu"}


def is_per_element(key: str, value: Any, shape: torch.Size) -> bool:
    """Whether an entry of the optimizer's state has one value for each element of its parameter."""
    return isinstance(value, Tensor) and value.shape == shape and (len(shape) > 0 or key not in _COUNTERS)


def place_state(
    state: State,
    group: dict[str, Any],
    shape: torch.Size,
    split: FlatShardSpec | None,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    """Reshards one parameter's optimizer state by `split` and moves it to `device`. `dtype` is the weight's."""
    for key, value in state.items():
        value = value.read() if isinstance(value, DeferredTensor) else value
        if is_per_element(key, value, shape):
            follows = value.is_floating_point() and dtype.is_floating_point
            state[key] = resharded(value, split, device, master_dtype(dtype if follows else value.dtype))
        elif isinstance(value, Tensor):
            on_device = key != "step" or counts_on_device(group)
            state[key] = value.to(device if on_device else "cpu", copy=True)


def counts_on_device(group: dict[str, Any]) -> bool:
    """Whether torch keeps the group's `step` on the device. Else it is on the host."""
    return bool(group.get("fused") or group.get("capturable"))


def is_placed(state: State, shape: torch.Size, split: FlatShardSpec | None) -> bool:
    """Whether `state` is sharded where it should be. It is not if the user has put full tensors into the optimizer."""
    return split is None or all(
        isinstance(value, ShardedTensor) or not is_per_element(key, value, shape) for key, value in state.items()
    )
