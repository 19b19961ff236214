"""Chooses the way to step an optimizer, from its class and the `optimizer_sharding` setting."""

import functools
import importlib.metadata
import inspect
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from packaging.version import Version
from torch import Tensor
from torch.optim import Optimizer

from dszero.state.optim.known import KNOWN, MAJOR_VERSIONS, Known, Way
from dszero.state.params.record import shape_of

_UNKNOWN = Known("replicated")
_HARMLESS_WRAPPERS = (
    "torch.optim.optimizer", "torch.optim.lr_scheduler", "torch.utils._contextlib", "dszero.zero.optim.routing",
)  # fmt: skip
_looked_up: WeakKeyDictionary[Optimizer, Known | None] = WeakKeyDictionary()


@dataclass(frozen=True)
class Sharding:
    way: Way
    finest: Way | None
    """The finest way that is right for the optimizer, or None if its class is unknown."""
    flat_groups: frozenset[int] = frozenset()
    """The groups that step flat shards, though the way is "tensor"."""

    @property
    def has_buckets(self) -> bool:
        """Whether `step` may be called for one bucket at a time. An unknown one may count its calls anywhere."""
        return self.finest is not None


def sharding_of(optimizer: Optimizer, setting: str) -> Sharding:
    """This is cheap enough for each step, so an option that changes during the run takes effect."""
    finest = _finest_way(optimizer)
    way: Any = (finest or "replicated") if setting == "auto" else setting
    known = _known(optimizer) if way == finest == "tensor" else None
    flat = (index for index, group in enumerate(optimizer.param_groups) if known and known.is_elementwise(group))
    return Sharding(way, finest, frozenset(flat))


def _finest_way(optimizer: Optimizer) -> Way | None:
    own, *inner = with_inner(optimizer)
    if (known := _known(own)) is None:
        return None
    ways = {_finest_way(each) for each in inner}
    if known.couples(own) or "replicated" in ways:
        return "replicated"
    # An inner optimizer's hooks would run for each bucket.
    has_hooks = any(vars(each).get(f"_optimizer_step_{when}_hooks") for each in inner for when in ("pre", "post"))
    return None if known.way != "replicated" and (None in ways or has_hooks) else known.way


def why_wrong(optimizer: Optimizer, setting: str) -> str | None:
    """Returns why the setting is known to give a wrong result with this optimizer, as a clause."""
    finest = _finest_way(optimizer)
    if setting in ("elementwise", "tensor") and finest == "replicated":
        return "couples its tensors"
    if setting == "elementwise" and len(with_inner(optimizer)) > 1:
        return "wraps another optimizer, which would not see the shards"
    if setting == "elementwise" and finest == "tensor" and not (_known(optimizer) or _UNKNOWN).may_be_elementwise:
        return "needs whole tensors"
    return None


def slots(optimizer: Optimizer) -> dict[Tensor, float]:
    """Returns the size of each parameter's state, as a multiple of the parameter. Unknown optimizers count as Adam."""
    found: dict[Tensor, float] = {}
    for each in with_inner(optimizer):
        known = _known(each)
        if known or len(with_inner(each)) == 1:
            for group, param in [(g, p) for g in each.param_groups for p in g["params"]]:
                shape = shape_of(param)
                found[param] = found.get(param, 0) + ((known or _UNKNOWN).slots(group, shape) if shape.numel() else 0)
    return found


def with_inner(optimizer: Optimizer) -> list[Optimizer]:
    """Returns the optimizer and those that it wraps, in an order that is the same on all ranks."""
    found = [optimizer]
    for each in found:
        for value in vars(each).values():
            members = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            found += [member for member in members if isinstance(member, Optimizer) and member not in found]
    return found


def _known(optimizer: Optimizer) -> Known | None:
    if optimizer not in _looked_up:
        _looked_up[optimizer] = _look_up(optimizer)
    return _looked_up[optimizer]


def _look_up(optimizer: Optimizer) -> Known | None:
    """A subclass counts as its base if it overrides only the constructor."""
    for kind in type(optimizer).__mro__:
        package = kind.__module__.partition(".")[0]
        if found := KNOWN.get(f"{package}.{kind.__qualname__}"):
            methods = [name for name, _ in inspect.getmembers(kind, inspect.isfunction) if name != "__init__"]
            is_unchanged = all(_unwrapped(getattr(optimizer, n)) is _unwrapped(getattr(kind, n)) for n in methods)
            is_patched = _module_of(_unwrapped(optimizer.step)).partition(".")[0] not in (package, "torch")
            return found if is_unchanged and not is_patched and _is_of_known_version(package) else None
    return None


@functools.cache
def _is_of_known_version(package: str) -> bool:
    if package not in MAJOR_VERSIONS:
        return True
    versions = (each.version for each in importlib.metadata.distributions(name=package))
    return Version(next(versions, "0")).major == MAJOR_VERSIONS[package]


def _unwrapped(method: Any) -> Any:
    """Strips the wrappers that torch, LR schedulers and dszero put around a method."""
    function = getattr(method, "__func__", method)
    is_harmless = _module_of(function) in _HARMLESS_WRAPPERS
    return _unwrapped(function.__wrapped__) if is_harmless and hasattr(function, "__wrapped__") else function


def _module_of(function: Any) -> str:
    """Reads the globals, since `functools.wraps` overwrites `__module__`."""
    return getattr(function, "__globals__", {}).get("__name__", "")
