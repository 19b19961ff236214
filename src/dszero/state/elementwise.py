"""Lists the optimizers that are known to be element-wise, so that each rank can step its own flat shards.

A trial step cannot prove this: an optimizer may treat a tagged parameter, or a later step, differently.
"""

import inspect
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

Slots = Callable[[dict[str, Any]], int]
"""Maps a parameter group to the number of parameter-sized state tensors that the optimizer keeps."""

_ADAMS_SLOTS = 2
_ELEMENTWISE: dict[str, Slots] = {
    "torch.optim.adadelta.Adadelta": lambda _: 2,
    "torch.optim.adagrad.Adagrad": lambda _: 1,
    "torch.optim.adam.Adam": lambda group: 2 + group["amsgrad"],
    "torch.optim.adamw.AdamW": lambda group: 2 + group["amsgrad"],
    "torch.optim.adamax.Adamax": lambda _: 2,
    "torch.optim.asgd.ASGD": lambda _: 1,
    "torch.optim.nadam.NAdam": lambda _: 2,
    "torch.optim.radam.RAdam": lambda _: 2,
    "torch.optim.rmsprop.RMSprop": lambda group: 1 + (group["momentum"] > 0) + group["centered"],
    "torch.optim.rprop.Rprop": lambda _: 2,
    "torch.optim.sgd.SGD": lambda group: int(group["momentum"] != 0),
    "deepspeed.ops.adam.cpu_adam.DeepSpeedCPUAdam": lambda _: 2,
    "deepspeed.ops.adam.fused_adam.FusedAdam": lambda _: 2,
    "deepspeed.ops.lion.cpu_lion.DeepSpeedCPULion": lambda _: 1,
    "deepspeed.ops.lion.fused_lion.FusedLion": lambda _: 1,
}
_HARMLESS_WRAPPERS = ("torch.optim.optimizer", "torch.optim.lr_scheduler", "dszero.zero.optim.routing")


def is_elementwise(optimizer: Optimizer, sharding: str) -> bool:
    """Whether `optimizer` can step flat shards. `sharding` is the value of the `optimizer_sharding` setting."""
    return _known_slots(optimizer) is not None if sharding == "auto" else sharding == "elementwise"


def slots(optimizer: Optimizer) -> dict[Any, int]:
    """Returns the number of parameter-sized state tensors per parameter. Unknown optimizers count as Adam."""
    of_group = _known_slots(optimizer) or (lambda _: _ADAMS_SLOTS)
    return {param: of_group(group) for group in optimizer.param_groups for param in group["params"]}


def wraps_another(optimizer: Optimizer) -> bool:
    return any(isinstance(value, Optimizer) for value in vars(optimizer).values())


def _known_slots(optimizer: Optimizer) -> Slots | None:
    """Looks up `optimizer` in `_ELEMENTWISE`. A subclass counts as its base if it overrides only the constructor."""
    for kind in type(optimizer).__mro__:
        if found := _ELEMENTWISE.get(f"{kind.__module__}.{kind.__qualname__}"):
            methods = [name for name, _ in inspect.getmembers(kind, inspect.isfunction) if name != "__init__"]
            is_unchanged = all(_unwrapped(getattr(optimizer, n)) is _unwrapped(getattr(kind, n)) for n in methods)
            defined_in = getattr(_unwrapped(optimizer.step), "__globals__", {}).get(
                "__name__", ""
            )  # The class may be monkey-patched.
            return found if is_unchanged and defined_in.startswith(("torch.", "deepspeed.")) else None
    return None


def _unwrapped(method: Any) -> Any:
    """Strips the wrappers that torch, LR schedulers and dszero put around `step`."""
    function = getattr(method, "__func__", method)
    is_harmless = getattr(function, "__globals__", {}).get("__name__") in _HARMLESS_WRAPPERS
    return _unwrapped(function.__wrapped__) if is_harmless and hasattr(function, "__wrapped__") else function
