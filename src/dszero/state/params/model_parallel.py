"""Parameters that tensor or expert parallelism shards.

To the engine, such a parameter is this rank's shard, which ZeRO may partition further. To the user's code and the
shard view, it is a `ShardedTensor` of the full shape.
"""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from dszero.errors import ShardError
from dszero.state.params import guard, zero3
from dszero.state.params.record import drop_record, record_of, shape_of, spec_of
from dszero.state.sharded_tensor import ShardedTensor, full_tensor, local_shard
from dszero.state.unguarded import runs_unguarded


def is_sharded(param: Tensor) -> bool:
    spec = spec_of(param)
    return spec is not None and spec.is_model_sharded


def place(param: Any) -> None:
    """Replaces a full parameter's data with this rank's shard. The parameter's spec must already be set."""
    param.data = _shard_of(param, param.data).clone()
    _update_guard(param)


def _update_guard(param: Any) -> None:
    if zero3.is_partitioned(param):
        param.ds_status = param.ds_status  # The setter chooses the class.
    elif is_gathered(param):
        guard.unguard(param)
    else:
        guard.guard_as_sharded(param, sharded_weight)


def _shard_of(param: Any, value: Tensor) -> Tensor:
    spec = record_of(param).spec
    return local_shard(value, spec.without_zero).view(spec.local_shape)


def _wrapped(param: Any, shard: Tensor) -> ShardedTensor:
    spec = record_of(param).spec
    return ShardedTensor(shard.view(-1), spec.without_zero, spec.shape)


@runs_unguarded
def sharded_weight(param: Any) -> ShardedTensor:
    if zero3.is_partitioned(param):
        return zero3.sharded_weight(param)
    record = record_of(param)
    shard = param.data if record.set_aside is None else record.set_aside
    return record.as_sharded(shard.view(-1), record.spec.without_zero)


def storages(param: Any) -> list[Tensor]:
    if is_gathered(param):
        return [param.data]
    copy = zero3.gathered_copy(param) if zero3.is_partitioned(param) else None
    return [sharded_weight(param), *([] if copy is None else [_wrapped(param, copy)])]


def is_gathered(param: Any) -> bool:
    spec = spec_of(param)
    return spec is not None and record_of(param).set_aside is not None


def is_whole(param: Any) -> bool:
    """Whether this rank has the full weight. In a pipeline it does until the engine starts."""
    return is_gathered(param) or not is_sharded(param)


@torch.inference_mode(False)
@runs_unguarded
def all_gather(param: Any, holder: Hashable) -> None:
    record = record_of(param)
    if not record.holders:
        value = full_tensor(sharded_weight(param)).to(param.device)
        if zero3.is_partitioned(param):  # Keeps the engine from releasing it.
            zero3.all_gather(param, __name__)
        record.set_aside = param.data
        param.data = value
        _update_guard(param)
        if param.requires_grad and record.gradient_check is None:
            record.gradient_check = param.register_hook(functools.partial(_require_shape, record.spec.local_shape))
    record.holders.add(holder)


def _require_shape(shape: torch.Size, gradient: Tensor) -> None:
    if gradient.shape != shape:
        raise ShardError("A weight that `parallel` shards cannot train inside `dszero.gathered`. Use torch.no_grad().")


@torch.inference_mode(False)
@runs_unguarded
def release(param: Any, holder: Hashable) -> None:
    record = record_of(param)
    record.holders.discard(holder)
    if not record.holders and record.set_aside is not None:
        param.data = record.set_aside.copy_(_shard_of(param, param.data))
        record.set_aside = None
        _update_guard(param)
        if zero3.is_partitioned(param):
            zero3.release(param, __name__)


def unshard(param: Any) -> None:
    if zero3.is_partitioned(param):
        zero3.unshard(param)
    else:
        guard.unguard(param)
        param.data = full_tensor(sharded_weight(param)).cpu()
        record_of(param).hand_over(param.data)
        drop_record(param)


def for_state_dict(param: Any) -> Tensor | None:
    return None if is_gathered(param) else record_of(param).for_user(sharded_weight(param))


def before_load(param: Any, value: Tensor) -> Tensor:
    if zero3.is_partitioned(param):
        value = zero3.before_load(param, value)
    if is_gathered(param) or value.shape != shape_of(param):
        return full_tensor(value)
    return _wrapped(param, _shard_of(param, value))


def after_load(param: Any) -> None:
    if zero3.is_partitioned(param):
        zero3.after_load(param)
