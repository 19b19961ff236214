"""Guards a parameter while its values are on other ranks.

An empty tensor is in its place, on which a norm is 0 and an edit is lost. Under the guard, the user's code sees the
true shape. Inside a step, a use gets what the parameter's `ds_on_use` gives. Between steps, element-wise work reaches
this rank's slice, and anything else raises. The engine still sees the empty tensor, on which it counts.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dszero.state.gradients import set_gradient
from dszero.state.sharded_tensor import ShardedTensor, full_tensor, local_shard, refuse, require_same_form

_DISPATCH = {"torch._tensor", "torch.overrides", "torch.functional", "torch.utils._device", __name__}
_DATA: Any = Tensor.data
_FOR_USERS = "deepspeed.moe.utils"
"""It splits the user's parameter groups by size, which all ranks must do alike."""
_ABOUT_SHAPE = {"shape", "ndim", "nbytes", "size", "dim", "numel", "nelement", "ndimension", "__len__"}
_ABOUT_VALUES = {"data", "T", "mT", "H", "mH", "real"}
_NOT_ABOUT_VALUES = {
    "data_ptr", "element_size", "get_device", "is_complex", "is_contiguous", "is_floating_point", "register_hook",
    "register_post_accumulate_grad_hook", "requires_grad_", "retain_grad", "new_empty", "new_full", "new_ones",
    "new_tensor", "new_zeros", "__dir__", "__hash__",
}  # fmt: skip


def is_guarded(param: Any) -> bool:
    return hasattr(param, "unguarded_class")


def guard(param: Any, slices: Callable[[Any], ShardedTensor]) -> None:
    """From now on the parameter's class follows its status, so a whole one costs nothing extra."""
    param.__class__ = _classes(param.__class__, slices)[0]
    param.ds_status = param.ds_status


def guard_as_absent(param: Any, slices: Callable[[Any], ShardedTensor]) -> None:
    """For a parameter that has no status."""
    unguard(param)
    param.__class__ = _classes(param.__class__, slices)[1]


def unguard(param: Any) -> None:
    param.__class__ = getattr(param, "unguarded_class", type(param))


@functools.cache
def _classes(base: Any, slices: Callable[[Any], ShardedTensor]) -> tuple[type, type]:
    class Present(base):
        unguarded_class = base

        @property
        def ds_status(self) -> Any:
            return self.__dict__["ds_status"]

        @ds_status.setter
        def ds_status(self, status: Any) -> None:
            self.__dict__["ds_status"] = status
            self.__class__ = Present if status.name == "AVAILABLE" and not vars(self).get("ds_is_piece") else Absent

        def _set_data(self, value: Tensor) -> None:
            if _is_for_the_engine(sys._getframe(1)):
                _DATA.__set__(self, value)
            else:
                _replace_data(self, self, value.data, slices)

        data = property(_DATA.__get__, _set_data)

        def __deepcopy__(self, memo: Any) -> Any:
            copy = base.__deepcopy__(self, memo)
            copy.__class__ = base
            return copy

    class Absent(Present):
        data = _DATA

        @classmethod
        def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            with torch._C.DisableTorchFunctionSubclass():
                if _is_for_the_engine(sys._getframe(1)):
                    return func(*args, **(kwargs or {}))
                return _for_the_user(func, args, kwargs or {}, cls, slices)

        def __deepcopy__(self, memo: Any) -> None:
            refuse("deepcopy")

        def __repr__(self) -> str:
            return f"Parameter of {slices(self)}"

    return Present, Absent


def _is_for_the_engine(frame: FrameType | None) -> bool:
    through_torch = False
    while frame is not None:
        name = frame.f_globals.get("__name__", "")
        if name == "torch.nn.modules.module" and not through_torch:  # `to`, `state_dict` and their like.
            return True
        if name not in _DISPATCH:
            if not name.startswith("torch."):
                return (
                    name.startswith(("deepspeed.", "dszero.state.", "dszero.zero.", "dszero.parallel."))
                    and name != _FOR_USERS
                )
            through_torch = True
        frame = frame.f_back
    return True


def _for_the_user(func: Any, args: Any, kwargs: Any, absent: type, slices: Callable[[Any], ShardedTensor]) -> Any:
    is_attribute = func.__name__ in ("__get__", "__set__")
    name = getattr(func.__self__, "__name__", "") if is_attribute else func.__name__
    if func.__name__ == "__set__" and name == "grad":
        return set_gradient(*args)
    if name == "type" and len(args) == 1:  # The name of the type, for a repr.
        return func(*args, **kwargs)
    if name in _NOT_ABOUT_VALUES or (is_attribute and name not in _ABOUT_SHAPE | _ABOUT_VALUES):
        return func(*args, **kwargs)
    if name == "equal" and all(isinstance(each, nn.Parameter) for each in args):
        return args[0] is args[1]  # How `BaseFinetuning` asks whether an optimizer has a parameter.

    def sliced(param: Tensor) -> Tensor:
        if name == "backward":  # One of its `inputs`, which only get gradients.
            return param
        on_use = None if name in _ABOUT_SHAPE or vars(param).get("ds_is_piece") else vars(param).get("ds_on_use")
        if on_use and (present := on_use(param)) is not None:
            return present
        follows_gradient = name not in _ABOUT_SHAPE and name not in ("data", "detach") and not name.endswith("_like")
        if follows_gradient and param.requires_grad and torch.is_grad_enabled():
            refuse(name)
        return with_aliases_noted(param, slices(param))

    given, kwargs = tree_map_only(absent, sliced, (args, kwargs))
    if func.__name__ == "__set__" and name == "data":
        return _replace_data(args[0], given[0], given[1], slices)
    if func.__name__ == "__set__" and isinstance(given[0], ShardedTensor):
        return given[0].copy_(given[1])
    return func(*given, **kwargs)


def with_aliases_noted(param: Any, shard: ShardedTensor) -> ShardedTensor:
    """For a shard that the user gets. It and its views keep their values through a later `param.data = x`."""
    if shard.aliases is not (aliases := vars(param).setdefault("ds_aliases", [])):
        shard.note_in(aliases)
    return shard


@torch.inference_mode(False)
@torch.no_grad()
def _replace_data(param: Any, target: Tensor, value: Tensor, slices: Callable[[Any], ShardedTensor]) -> None:
    """`param.data = value`. The engine owns the shard's memory, so it is the earlier aliases that move."""
    require_same_form(target, value)
    shard = slices(param)
    storage, earlier = shard.local, shard.local.clone()
    aliases = [reference() for reference in vars(param).pop("ds_aliases", ())]
    for alias in (*aliases, vars(param).pop("ds_slices", None)):
        if alias is not None and alias.local.data_ptr() == storage.data_ptr():
            alias.local, alias.aliases = earlier, None
    if not isinstance(target, ShardedTensor):
        _DATA.__set__(param, full_tensor(value).to(param.device))
        slices(param)  # It takes the edit in.
        return
    storage.copy_(local_shard(value, shard.split))
    if isinstance(value, ShardedTensor) and (value.split, value.device) == (shard.split, shard.device):
        value.local = storage
        value.note_in(vars(param).setdefault("ds_aliases", []))


def gathered_for(operation: str, tensor: Any) -> Any:
    """For an operation that passes the guard by."""
    if not (is_guarded(tensor) and type(tensor).data is _DATA):
        return tensor
    on_use = None if vars(tensor).get("ds_is_piece") else vars(tensor).get("ds_on_use")
    present = on_use and on_use(tensor)
    return refuse(operation) if present is None else present
