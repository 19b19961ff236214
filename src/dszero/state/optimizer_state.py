"""Moves one parameter's optimizer state to this rank's shard of it."""

from typing import Any

import torch
from torch import Tensor

from dszero.state.flat_shard import FlatShardSpec
from dszero.state.sharded_tensor import ShardedTensor, resharded

State = dict[str, Any]

# Only for a parameter that is itself a scalar does the shape not tell these from state that is kept by element.
_COUNTERS = {"step", "mu_product", "eta", "mu"}


def is_per_element(key: str, value: Any, shape: torch.Size) -> bool:
    """Whether an entry of the optimizer's state has one value for each element of its parameter."""
    return isinstance(value, Tensor) and value.shape == shape and (len(shape) > 0 or key not in _COUNTERS)


def place_state(
    state: State, group: dict[str, Any], shape: torch.Size, split: FlatShardSpec | None, device: torch.device
) -> None:
    """Bring one parameter's state, from wherever it is, to this rank's share on `device`."""
    for key, value in state.items():
        if is_per_element(key, value, shape):
            dtype = torch.float32 if value.is_floating_point() else value.dtype
            state[key] = resharded(value, split, device, dtype)
        elif isinstance(value, Tensor):
            on_device = key != "step" or group.get("fused") or group.get("capturable")
            state[key] = value.to(device if on_device else "cpu", copy=True)


def is_placed(state: State, shape: torch.Size, split: FlatShardSpec | None) -> bool:
    """False for state that the user has put into the optimizer whole."""
    return split is None or all(
        isinstance(value, ShardedTensor) or not is_per_element(key, value, shape) for key, value in state.items()
    )
