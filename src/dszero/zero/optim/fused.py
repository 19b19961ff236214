"""Steps torch's Adam and AdamW with their fused kernel, which passes over the memory only once."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from dszero.zero.optim.proxy import State, step_copy


def can_fuse(optimizer: Optimizer, groups: list[dict[str, Any]], state: dict[Tensor, State]) -> bool:
    """Only where the user has left the choice of the kernel to torch."""
    return (
        type(optimizer) in (Adam, AdamW)
        and all(
            group["fused"] is None
            and group["foreach"] is None
            and not (group["capturable"] or group["differentiable"])
            and not any(isinstance(value, Tensor) for value in (group["lr"], *group["betas"]))
            for group in groups
        )
        and all(
            isinstance(tensor, Tensor) and tensor.is_contiguous()
            for param, own in state.items()
            for tensor in (param, param.grad, *own.values())
        )
    )


def step_fused(optimizer: Optimizer, groups: list[dict[str, Any]], state: dict[Tensor, State]) -> None:
    """The kernel counts steps on the device. The state keeps its count on the host, as the user's own kernel would."""
    counts = {
        param: own.get("step", torch.zeros((), dtype=torch.float32, device="cpu")) for param, own in state.items()
    }
    for param, own in state.items():
        if own:
            own["step"] = param.new_full((), float(counts[param]))
    step_copy(optimizer, [{**group, "fused": True} for group in groups], state)
    for param, count in counts.items():
        state[param]["step"] = count.add_(1)
