"""Runs one optimizer step on tensors other than the optimizer's own. Adam and AdamW use torch's fused kernel."""

from collections import OrderedDict, defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from dszero.state.optim.flat import State


def can_fuse(optimizer: Optimizer, groups: list[dict[str, Any]], state: dict[Tensor, State]) -> bool:
    """Whether the fused Adam kernel applies. It is used only if the user has left the choice of kernel to torch."""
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
            isinstance(tensor, Tensor) and tensor.is_contiguous() and not tensor.is_complex()
            for param, own in state.items()
            for tensor in (param, param.grad, *own.values())
        )
    )


def step_fused(optimizer: Optimizer, groups: list[dict[str, Any]], state: dict[Tensor, State]) -> None:
    """Runs the fused kernel, which needs `step` on the device. The state keeps it on the host, as unfused Adam does."""
    counts = {
        param: own.get("step", torch.zeros((), dtype=torch.float32, device="cpu")) for param, own in state.items()
    }
    for param, own in state.items():
        if own:
            own["step"] = param.new_full((), float(counts[param]), dtype=torch.float32)
    step_copy(optimizer, [{**group, "fused": True} for group in groups], state)
    for param, count in counts.items():
        state[param]["step"] = count.add_(1)


def step_copy(optimizer: Optimizer, groups: list[dict[str, Any]], state: dict[Tensor, State], **kwargs: Any) -> None:
    """Steps a temporary copy of `optimizer` on the given `groups` and `state`.

    Counters that the step updates on the optimizer or its groups are discarded with the copy. The real optimizer is
    stepped once afterwards, without gradients, which updates those counters and runs its hooks.
    """
    copy = object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer))
    vars(copy).pop("step", None)  # A scheduler's wrapper, or ours, which would step the original.
    copy._optimizer_step_pre_hooks = OrderedDict()
    copy._optimizer_step_post_hooks = OrderedDict()
    copy.param_groups = groups
    copy.state = defaultdict(dict, state)
    try:
        copy.step(**kwargs)
    finally:
        copy.__class__ = Optimizer  # Its own `__del__` may free native state that the original still uses.
    state.update(copy.state)
