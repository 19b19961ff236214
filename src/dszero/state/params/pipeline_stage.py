"""Parameters that lie on some stages of a pipeline only. They outlive an engine, so all that is known is on them.

To the shard view such a weight is a `ShardedTensor`, of which the other stages hold nothing. So norms, checkpoints and
callbacks cover the whole model on every rank.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dszero.distributed.dims import ParallelDims
from dszero.state.flat_shard import FlatShardSpec
from dszero.state.params import guard
from dszero.state.params.zero3 import remove_state_hooks
from dszero.state.sharded_tensor import ShardedTensor, full_tensor


@dataclass
class Home:
    dims: ParallelDims
    stages: Sequence[int]
    """Those that use the weight. The first has its gradient and optimizer state, and the others have a copy."""
    holders: set[Hashable] = field(default_factory=set)
    slices: ShardedTensor | None = None

    @property
    def is_here(self) -> bool:
        return self.dims.pp_rank in self.stages

    @property
    def is_owned(self) -> bool:
        return self.dims.pp_rank == self.stages[0]


def is_placed(param: Tensor) -> bool:
    return "ds_home" in vars(param)


def home_of(param: Tensor) -> Home:
    return vars(param)["ds_home"]


def place(param: Any, dims: ParallelDims, stages: Sequence[int]) -> None:
    """Let go of a whole parameter, unless this rank runs one of `stages`."""
    param.ds_shape, param.ds_home, param.grad = param.shape, Home(dims, stages), None
    if param.ds_home.is_here:
        param.data = param.data.contiguous()
    else:
        _let_go(param)


def _let_go(param: Any) -> None:
    param.data = param.new_empty(0)
    guard.guard_as_absent(param, slices)


def _on_stage(param: Any, stage: int) -> ShardedTensor:
    dims = param.ds_home.dims
    split = FlatShardSpec.copied(param.ds_shape.numel(), dims.dp, stage * dims.dp)
    if stage != dims.pp_rank:
        return ShardedTensor(param.new_empty(0), split, param.ds_shape)
    if not param.is_contiguous():  # After `p.data = ...`.
        param.data = param.data.contiguous()
    return ShardedTensor(param.data.view(-1), split, param.ds_shape)


def slices(param: Any) -> ShardedTensor:
    """Always the same object, so that tied weights stay recognisable."""
    home = home_of(param)
    now = _on_stage(param, home.stages[0])
    if home.slices is None or (home.slices.dtype, home.slices.device) != (now.dtype, now.device):
        home.slices = now
    home.slices.local = now.local
    return home.slices


def storages(param: Any) -> list[Tensor]:
    return [param.data] if is_gathered(param) else [_on_stage(param, stage) for stage in home_of(param).stages]


def is_gathered(param: Any) -> bool:
    return bool(home_of(param).holders)


def all_gather(param: Any, holder: Hashable) -> None:
    home = home_of(param)
    if not home.holders:
        with torch.inference_mode(False):
            value = full_tensor(slices(param))
            if not home.is_here:
                guard.unguard(param)
                param.data = value.to(param.device)
    home.holders.add(holder)


def release(param: Any, holder: Hashable) -> None:
    home = home_of(param)
    home.holders.discard(holder)
    if not home.holders and not home.is_here:
        with torch.inference_mode(False):
            _let_go(param)


def unshard(module: nn.Module) -> None:
    remove_state_hooks(module, _STATE_HOOKS)
    for param in filter(is_placed, module.parameters()):
        all_gather(param, None)
        param.data = param.data.cpu()
        for name in ("ds_home", "ds_shape", "ds_aliases"):
            vars(param).pop(name, None)


def protect(module: nn.Module) -> None:
    """Let `state_dict` and `load_state_dict` cover the whole model."""
    remove_state_hooks(module, _STATE_HOOKS)
    for owner in filter(_own, module.modules()):
        owner._register_state_dict_hook(_show_slices)
        owner._register_load_state_dict_pre_hook(_load_what_is_here, with_module=True)


def _own(module: nn.Module) -> dict[str, Any]:
    return {name: p for name, p in module._parameters.items() if p is not None and is_placed(p)}


def _show_slices(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, param in _own(module).items():
        if prefix + name in state and not is_gathered(param):
            state[prefix + name] = guard.with_aliases_noted(param, slices(param))


def _load_what_is_here(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, param in _own(module).items():
        if isinstance(value := state.get(prefix + name), Tensor):
            value = full_tensor(value)
            is_wanted = home_of(param).is_here or is_gathered(param) or value.shape != param.ds_shape
            state[prefix + name] = value if is_wanted else param.new_empty(0)


_STATE_HOOKS = (_show_slices, _load_what_is_here)
