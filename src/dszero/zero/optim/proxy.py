"""Steps the user's optimizer on slices, while the optimizer itself keeps the module's parameters."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dszero.state.flat_shard import FlatShardSpec
from dszero.state.sharded_tensor import ShardedTensor, resharded
from dszero.zero.patches.experts import parameter_groups

State = dict[str, Any]

# Only for a parameter that is itself a scalar does the shape not tell these from state that is kept by element.
_COUNTERS = {"step", "mu_product", "eta", "mu"}


class ProxyOptimizer(Optimizer):
    """The optimizer that DeepSpeed is given. It reports which of its flat tensors are due, and `update` steps them."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        super().__init__(parameter_groups(params), {"lr": 0.0, "betas": (0.0, 0.0)})
        self.update: Callable[[Sequence[Tensor]], None] | None = None

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if self.update is not None:
            self.update([tensor for group in self.param_groups for tensor in group["params"]])


def stand_in_for(param: Tensor, master: Tensor) -> Tensor:
    """The master's memory, with the marks that the user has put on the parameter for the optimizer to read."""
    stand_in = master.detach()
    marks = {name: value for name, value in vars(param).items() if not name.startswith("ds_") and not callable(value)}
    vars(stand_in).update(marks)
    return stand_in


def step_copy(optimizer: Optimizer, groups: list[dict[str, Any]], state: dict[Tensor, State], **kwargs: Any) -> None:
    """One step of a throw-away copy of `optimizer`, on other tensors.

    Whatever the step counts on the optimizer or its groups is dropped with the copy. The real optimizer is stepped
    once afterwards, without gradients, which does that counting and runs its hooks.
    """
    copy = object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer))
    vars(copy).pop("step", None)  # A scheduler's wrapper, or ours, which would step the original.
    copy._optimizer_step_pre_hooks, copy._optimizer_step_post_hooks = OrderedDict(), OrderedDict()
    copy.param_groups, copy.state = groups, defaultdict(dict, state)
    try:
        copy.step(**kwargs)
    finally:
        copy.__class__ = Optimizer  # Its own `__del__` may free native state that the original still uses.
    state.update(copy.state)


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
