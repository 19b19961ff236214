"""Parameters that only some stages of a pipeline hold.

To the shard view, such a weight is a `ShardedTensor` whose shard is empty on the other stages. So norms, checkpoints
and callbacks cover the full model on every rank.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from dszero.state.params import guard
from dszero.state.params.record import drop_record, record_of, shape_of
from dszero.state.sharded_tensor import ShardedTensor, full_tensor
from dszero.state.unguarded import runs_unguarded


def is_local(param: Tensor) -> bool:
    """Whether this rank's stage uses the weight."""
    spec = record_of(param).spec
    return spec.dims.pp_rank in spec.stages


def is_owned(param: Tensor) -> bool:
    """Whether this rank's stage has the weight's gradient and optimizer state."""
    spec = record_of(param).spec
    return spec.dims.pp_rank == spec.stages[0]


@runs_unguarded
def place(param: Any) -> None:
    """Frees the parameter's data unless this rank's stage uses it. The parameter's spec must already be set."""
    if is_local(param):
        param.data = param.data.contiguous()
    else:
        param.data = param.new_empty(0)
        guard.guard_as_sharded(param, sharded_weight)


@runs_unguarded
def _storage_on(param: Any, stage: int) -> Tensor:
    if stage != record_of(param).spec.dims.pp_rank:
        return param.new_empty(0)
    if not param.is_contiguous():  # After `p.data = ...`.
        param.data = param.data.contiguous()
    return param.data.view(-1)


def sharded_weight(param: Any) -> ShardedTensor:
    record = record_of(param)
    first = record.spec.stages[0]
    return record.as_sharded(_storage_on(param, first), record.spec.on_stage(first))


def storages(param: Any) -> list[Tensor]:
    if is_gathered(param):
        return [param.data]
    spec = record_of(param).spec
    return [ShardedTensor(_storage_on(param, stage), spec.on_stage(stage), spec.shape) for stage in spec.stages]


def is_gathered(param: Any) -> bool:
    return bool(record_of(param).holders)


@torch.inference_mode(False)
def all_gather(param: Any, holder: Hashable) -> None:
    if not is_gathered(param):
        value = full_tensor(sharded_weight(param))
        if not is_local(param):
            guard.unguard(param)
            param.data = value.to(param.device)
    record_of(param).holders.add(holder)


@torch.inference_mode(False)
def release(param: Any, holder: Hashable) -> None:
    record_of(param).holders.discard(holder)
    if not is_gathered(param) and not is_local(param):
        place(param)


def unshard(param: Any) -> None:
    all_gather(param, None)
    param.data = param.data.cpu()
    drop_record(param)


def for_state_dict(param: Any) -> Tensor | None:
    return None if is_gathered(param) else record_of(param).for_user(sharded_weight(param))


def before_load(param: Any, value: Tensor) -> Tensor:
    value = full_tensor(value)
    if is_local(param) or is_gathered(param) or value.shape != shape_of(param):
        return value
    return sharded_weight(param)  # The shard is empty on this rank, so nothing is read.


def after_load(param: Any) -> None:
    pass
