"""Parameters that ZeRO-3 has partitioned. They outlive an engine, so all that is known of them is on them."""

import functools
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from dszero.distributed import ranks
from dszero.distributed.dims import SAME_SHARD
from dszero.state.flat_shard import FlatShardSpec
from dszero.state.params import functorch, guard
from dszero.state.sharded_tensor import ShardedTensor, full_tensor
from dszero.state.spec import cut_of, split_of_piece, spread

_METHODS_OF_ZERO3 = {
    "aligned_size", "all_gather", "all_gather_coalesced", "convert_to_zero_parameters", "is_external_param", "item",
    "nvme_swapper", "padding_size", "partition", "partition_gradients", "partition_numel", "reduce_gradients_at_owner",
}  # fmt: skip
_WHILE_LOADING = "load_state_dict"
ONLY_FOR_GATHERING = "only for gathering"
"""Marks a leaf module whose gradients are still reduced one by one, so that it may be called twice."""


def is_partitioned(param: Tensor) -> bool:
    return "ds_tensor" in vars(param)


def is_reduced_with_its_leaf(param: Tensor) -> bool:
    return "ds_z3_leaf_module" in vars(param) and vars(param)["ds_z3_leaf_module"]._z3_leaf != ONLY_FOR_GATHERING


def shape_of(param: Tensor) -> torch.Size:
    cut = cut_of(param)
    return cut.shape if cut else vars(param).get("ds_shape", param.shape)


def is_gathered(param: Any) -> bool:
    """Whether someone keeps the partitioned parameter whole, so that `param.data` is its true value."""
    return any(not isinstance(user, int) for user in param.ds_active_sub_modules)


def slices(param: Any) -> ShardedTensor:
    """The partitioned parameter's own storage. Always the same object, so that tied weights stay recognisable."""
    keep_edits(param)
    split = split_of(param)
    own = split.of(ranks.rank())
    storage = _at_rest(param)[: own.stop - own.start]
    known = vars(param).get("ds_slices")
    if known is None or (known.dtype, known.device, known.split) != (storage.dtype, storage.device, split):
        param.ds_slices = ShardedTensor(storage, split, shape_of(param))
    param.ds_slices.local = storage
    return param.ds_slices


def _for_edits(param: Any) -> ShardedTensor:
    """A piece stays guarded while the engine has gathered it, and that copy will overwrite the slices."""
    copy = gathered_copy(param) if vars(param).get("ds_is_piece") else None
    return slices(param) if copy is None else ShardedTensor(copy.view(-1), split_of_piece(param), shape_of(param))


def gathered_copy(param: Any) -> Tensor | None:
    """The whole copy that the engine has of the parameter at this moment, if any."""
    if param.ds_status.name == "INFLIGHT":
        param.ds_prefetches.pop(param).wait()
    return param.data if param.ds_status.name == "AVAILABLE" else None


def storages(param: Any) -> list[Tensor]:
    copy = gathered_copy(param)
    return [slices(param)] if copy is None else [slices(param), copy]


def all_gather(param: Any, holder: Hashable) -> None:
    """Make the parameter whole until `release`. Every rank must call this."""
    if gathered_copy(param) is None:
        with torch.inference_mode(False):
            param.all_gather()
    param.ds_active_sub_modules.add(holder)


def release(param: Any, holder: Hashable) -> None:
    if holder in param.ds_active_sub_modules:
        param.ds_active_sub_modules.remove(holder)
        if param.ds_is_offloaded and not isinstance(holder, int):
            keep_edits(param)
        drop_unused_copy(param)


def drop_unused_copy(param: Any) -> None:
    if not param.ds_active_sub_modules and not param.ds_persist and gathered_copy(param) is not None:
        param.partition()


def keep_edits(param: Any) -> None:
    """While there is a whole copy, that is what an edit in place reaches. The engine would throw it away."""
    if param.ds_status.name == "AVAILABLE":
        own = split_of(param).in_chunk(ranks.rank())
        _at_rest(param)[: own.stop - own.start] = vars(param).get("ds_piece", param.data).reshape(-1)[own]
        param.ds_kept_version = param._version


def _at_rest(param: Any) -> Tensor:
    """While a weight that lies on disk is gathered, the engine's own tensor is a copy."""
    return vars(param).get("ds_at_rest", param.ds_tensor).detach()


def split_of(param: Any) -> FlatShardSpec:
    cut = cut_of(param)
    return spread(param, FlatShardSpec.even(param.ds_numel, cut.dims.size(*SAME_SHARD) if cut else ranks.world_size()))


def _partition_with_edits(param: Any, partition: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    # A copy to the host at each release would double the traffic, so there only an edit that torch counts is kept.
    if not param.ds_is_offloaded or param._version != vars(param).get("ds_kept_version"):
        keep_edits(param)
        if param.is_cuda:  # The next all-gather runs on another stream.
            param.ds_kept = torch.cuda.current_stream().record_event()
    partition(*args, **kwargs)


def _gather_outside_transforms(param: Any, gather: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """DeepSpeed calls this where a weight is named past its module."""
    if not functorch.are_active():
        return gather(*args, **kwargs)
    with functorch.suspended():
        result = gather(*args, **kwargs)
        vars(param).get("ds_on_use", lambda _: None)(param)
    return result


def protect(module: nn.Module) -> None:
    """Without this, the user's code and `state_dict` see empty tensors, and `load_state_dict` refuses every shape."""
    for param in filter(is_partitioned, module.parameters()):
        if not guard.is_guarded(param):
            guard.guard(param, _for_edits)
            vars(param)["partition"] = functools.partial(_partition_with_edits, param, vars(param)["partition"])
            vars(param)["all_gather"] = functools.partial(_gather_outside_transforms, param, vars(param)["all_gather"])
    remove_state_hooks(module, _STATE_HOOKS)
    for owner in filter(_own, module.modules()):
        owner._register_state_dict_hook(_show_slices)
        owner._register_load_state_dict_pre_hook(_hold_for_loading, with_module=True)
        owner.register_load_state_dict_post_hook(_release_after_loading)


def unshard(module: nn.Module) -> None:
    """Turn the module's parameters into ordinary ones on the host, one at a time. Every rank must call this."""
    remove_state_hooks(module, _STATE_HOOKS)
    for param in filter(is_partitioned, module.parameters()):
        guard.unguard(param)
        param.data = full_tensor(slices(param)).to("cpu", param.dtype)
        for name in [name for name in vars(param) if name.startswith("ds_") or name in _METHODS_OF_ZERO3]:
            delattr(param, name)


def _own(module: nn.Module) -> dict[str, Any]:
    return {name: p for name, p in module._parameters.items() if p is not None and is_partitioned(p)}


def _show_slices(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, param in _own(module).items():
        if prefix + name in state:
            copy = None if vars(param).get("ds_is_piece") else gathered_copy(param)
            state[prefix + name] = guard.with_aliases_noted(param, slices(param)) if copy is None else copy


def _hold_for_loading(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, param in _own(module).items():
        if prefix + name in state:
            state[prefix + name] = full_tensor(state[prefix + name])
            all_gather(param, _WHILE_LOADING)


def _release_after_loading(module: nn.Module, _: Any) -> None:
    for param in _own(module).values():
        release(param, _WHILE_LOADING)


_STATE_HOOKS = (_show_slices, _hold_for_loading, _release_after_loading)


def remove_state_hooks(module: nn.Module, ours: Collection[Callable[..., None]]) -> None:
    for owner in module.modules():
        for hooks in (
            owner._state_dict_hooks,
            owner._load_state_dict_pre_hooks,
            owner._load_state_dict_post_hooks,
        ):
            for key in [key for key, hook in hooks.items() if getattr(hook, "hook", hook) in ours]:
                del hooks[key]
