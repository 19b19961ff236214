"""Guards a sharded parameter by intercepting torch ops on it.

Its storage is empty or partial, so a norm would be wrong and an edit lost. Under the guard, user code sees the full
shape. Inside a step, ops use the tensor that the record's `on_use` returns. Between steps, element-wise ops act on this
rank's shard, and all others raise. The engine bypasses the guard: see `dszero.state.unguarded`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dszero.state.gradients import set_gradient
from dszero.state.params.record import record_of
from dszero.state.sharded_tensor import ShardedTensor, full_tensor, local_shard, refuse, require_same_form
from dszero.state.unguarded import runs_unguarded, unguarded

_DATA: Any = Tensor.data
_ABOUT_SHAPE = {"shape", "ndim", "nbytes", "size", "dim", "numel", "nelement", "ndimension", "__len__"}
_ABOUT_VALUES = {"data", "T", "mT", "H", "mH", "real"}
_NOT_ABOUT_VALUES = {
    "data_ptr", "element_size", "get_device", "is_complex", "is_contiguous", "is_floating_point", "register_hook",
    "register_post_accumulate_grad_hook", "requires_grad_", "retain_grad", "new_empty", "new_full", "new_ones",
    "new_tensor", "new_zeros", "__dir__", "__hash__",
}  # fmt: skip


def is_guarded(param: Any) -> bool:
    return hasattr(param, "unguarded_class")


def guard(param: Any, sharded_weight: Callable[[Any], ShardedTensor]) -> None:
    """Guards a ZeRO-3 parameter. Its class then follows `ds_status`, so the guard is free while it is all-gathered."""
    param.__class__ = _classes(param.__class__, sharded_weight)[0]
    param.ds_status = param.ds_status


def guard_as_sharded(param: Any, sharded_weight: Callable[[Any], ShardedTensor]) -> None:
    """Guards a parameter that ZeRO-3 has not partitioned, and that therefore has no `ds_status`."""
    unguard(param)
    param.__class__ = _classes(param.__class__, sharded_weight)[1]


def unguard(param: Any) -> None:
    param.__class__ = getattr(param, "unguarded_class", type(param))


@functools.cache
def _classes(base: Any, sharded_weight: Callable[[Any], ShardedTensor]) -> tuple[type, type]:
    class Gathered(base):
        unguarded_class = base

        @property
        def ds_status(self) -> Any:
            return self.__dict__["ds_status"]

        @ds_status.setter
        def ds_status(self, status: Any) -> None:
            self.__dict__["ds_status"] = status
            self.__class__ = (
                Gathered if status.name == "AVAILABLE" and not record_of(self).holds_model_shard else Sharded
            )

        def _set_data(self, value: Tensor) -> None:
            if torch._C._is_torch_function_enabled():
                _replace_data(self, self, value.data, sharded_weight)
            else:
                _DATA.__set__(self, value)

        data = property(_DATA.__get__, _set_data)

        def __deepcopy__(self, memo: Any) -> Any:
            copy = base.__deepcopy__(self, memo)
            copy.__class__ = base
            return copy

    class Sharded(Gathered):
        data = _DATA

        @classmethod
        def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            with unguarded():
                return _for_the_user(func, args, kwargs or {}, cls, sharded_weight)

        def __deepcopy__(self, memo: Any) -> None:
            refuse("deepcopy")

        def __repr__(self) -> str:
            return f"Parameter of {sharded_weight(self)}"

    return Gathered, Sharded


def _for_the_user(
    func: Any, args: Any, kwargs: Any, sharded_class: type, sharded_weight: Callable[[Any], ShardedTensor]
) -> Any:
    is_attribute = func.__name__ in ("__get__", "__set__")
    name = getattr(func.__self__, "__name__", "") if is_attribute else func.__name__
    if func.__name__ == "__set__" and name == "grad":
        return set_gradient(*args)
    if name == "type" and len(args) == 1:  # The name of the type, for a repr.
        return func(*args, **kwargs)
    if name in _NOT_ABOUT_VALUES or (is_attribute and name not in _ABOUT_SHAPE | _ABOUT_VALUES):
        return func(*args, **kwargs)
    if name == "equal" and all(isinstance(each, nn.Parameter) for each in args):
        return args[0] is args[1]  # `BaseFinetuning` uses this to check whether an optimizer has a parameter.

    def sliced(param: Tensor) -> Tensor:
        if name == "backward":  # The parameter is in `inputs`, so it only receives a gradient.
            return param
        if name not in _ABOUT_SHAPE and (provided := _on_use(param)) is not None:
            return provided
        follows_gradient = name not in _ABOUT_SHAPE and name not in ("data", "detach") and not name.endswith("_like")
        if follows_gradient and param.requires_grad and torch.is_grad_enabled():
            refuse(name)
        return record_of(param).for_user(sharded_weight(param))

    given, kwargs = tree_map_only(sharded_class, sliced, (args, kwargs))
    if func.__name__ == "__set__" and name == "data":
        return _replace_data(args[0], given[0], given[1], sharded_weight)
    if func.__name__ == "__set__" and isinstance(given[0], ShardedTensor):
        return given[0].copy_(given[1])
    return func(*given, **kwargs)


@torch.inference_mode(False)
@torch.no_grad()
@runs_unguarded
def _replace_data(param: Any, target: Tensor, value: Tensor, sharded_weight: Callable[[Any], ShardedTensor]) -> None:
    """Implements `param.data = value`. The engine owns the shard's memory, so existing aliases move to a copy."""
    require_same_form(target, value)
    shard = sharded_weight(param)
    storage = shard.local
    earlier = shard.local.clone()
    record = record_of(param)
    aliases = [*(reference() for reference in record.aliases), record.sharded]
    record.aliases = []
    record.sharded = None
    for alias in aliases:
        if alias is not None and alias.local.data_ptr() == storage.data_ptr():
            alias.local = earlier
            alias.aliases = None
    if not isinstance(target, ShardedTensor):
        _DATA.__set__(param, full_tensor(value).to(param.device))
        sharded_weight(param)  # Writes the edit back to the shard.
        return
    storage.copy_(local_shard(value, shard.split))
    if isinstance(value, ShardedTensor) and (value.split, value.device) == (shard.split, shard.device):
        value.local = storage
        value.note_in(record.aliases)


def gathered_for(operation: str, tensor: Any) -> Any:
    """Returns `tensor` for an op that bypasses the guard. A sharded weight is all-gathered if possible, or raises."""
    if not (is_guarded(tensor) and type(tensor).data is _DATA):
        return tensor
    provided = _on_use(tensor)
    return refuse(operation) if provided is None else provided


def _on_use(param: Tensor) -> Tensor | None:
    record = record_of(param)
    if record.on_use is None or record.holds_model_shard or record.is_being_saved:
        return None
    return record.on_use(param)
