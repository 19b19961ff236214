"""Steps the user's Adam or AdamW with DeepSpeed's CPU Adam kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from dszero.state.optim.flat import State
from dszero.zero.native import BuildError, load_op


def why_unsuitable(optimizer: Optimizer, device: torch.device) -> str | None:
    """Returns the reason not to step `optimizer` with `DeepSpeedCPUAdam`, or None if there is none."""
    if type(optimizer) not in (Adam, AdamW):
        return "DeepSpeedCPUAdam stands in only for torch's own Adam and AdamW"
    if any(group["fused"] for group in optimizer.param_groups):
        return "its fused kernel is about as fast as DeepSpeedCPUAdam"
    if lacking := next(filter(None, map(_lacking, optimizer.param_groups)), None):
        return f"DeepSpeedCPUAdam has no {lacking}"
    try:
        load_op("CPUAdamBuilder", device)
    except BuildError as error:
        return f"DeepSpeedCPUAdam cannot be built, since {error}"
    return None


def _lacking(group: dict[str, Any]) -> str | None:
    return next((name for name in ("amsgrad", "maximize", "differentiable") if group[name]), None)


class HostAdam:
    """Runs `DeepSpeedCPUAdam` on state in torch's format, so that checkpoints do not depend on the kernel."""

    def __init__(self) -> None:
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        self._by_decoupling = {
            decoupled: DeepSpeedCPUAdam([torch.zeros(1, device="cpu")], adamw_mode=decoupled)
            for decoupled in (False, True)
        }

    @staticmethod
    def takes(groups: list[dict[str, Any]]) -> bool:
        """Whether the kernel supports `groups`, which may have been added to or changed since startup."""
        return not any(map(_lacking, groups))

    def step(self, groups: list[dict[str, Any]], state: dict[Tensor, State]) -> None:
        for group in groups:
            adam = self._by_decoupling[bool(group["decoupled_weight_decay"])]
            settings = {"lr": float(group["lr"]), "betas": tuple(map(float, group["betas"])), "bias_correction": True}
            adam.param_groups = [{**group, **settings}]
            for param in group["params"]:
                if own := state[param]:
                    adam.state[param] = {**own, "step": int(own["step"])}
            adam.step()
            for param in group["params"]:
                stepped = adam.state.pop(param)
                state[param] = {**stepped, "step": torch.tensor(float(stepped["step"]), device="cpu")}
            adam.param_groups = []
