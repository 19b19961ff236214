"""Parameters under tensor or expert parallelism. They outlive an engine, so all that is known of them is on them.

To the engine, a divided parameter is this rank's piece, which ZeRO may shard further among those that have it. To the
user's code and the shard view, it is a `ShardedTensor` of the whole shape.
"""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from dszero.errors import ShardError
from dszero.state.params import guard, zero3
from dszero.state.sharded_tensor import ShardedTensor, full_tensor, local_shard
from dszero.state.spec import Cut, cut_of, split_of_piece


def is_sharded(param: Tensor) -> bool:
    cut = cut_of(param)
    return cut is not None and cut.divides


def describe(module: nn.Module, layers: int) -> str:
    sizes = {param: zero3.shape_of(param).numel() for param in module.parameters()}
    share = sum(size for param, size in sizes.items() if is_sharded(param)) / sum(sizes.values())
    return f"{layers} layer{'s are' if layers > 1 else ' is'} divided, with {share:.0%} of the parameters"


def place(param: Any, cut: Cut) -> None:
    """Keep only this rank's piece of a whole parameter."""
    param.ds_cut, param.grad = cut, None
    if cut.divides:
        param.data = _piece_of(param, param.data).clone()
        _guard(param)


def _guard(param: Any) -> None:
    param.ds_is_piece = True
    if zero3.is_partitioned(param):
        param.ds_status = param.ds_status
    else:
        guard.guard_as_absent(param, slices)


def _piece_of(param: Any, value: Tensor) -> Tensor:
    return local_shard(value, split_of_piece(param)).view(param.ds_cut.piece_shape)


def _wrapped(param: Any, piece: Tensor) -> ShardedTensor:
    return ShardedTensor(piece.view(-1), split_of_piece(param), param.ds_cut.shape)


def slices(param: Any) -> ShardedTensor:
    """Always the same object, so that tied weights stay recognisable."""
    if zero3.is_partitioned(param):
        return zero3.slices(param)
    now, known = _wrapped(param, vars(param).get("ds_piece", param.data)), vars(param).get("ds_slices")
    if known is None or (known.dtype, known.device) != (now.dtype, now.device):
        param.ds_slices = now
    param.ds_slices.local = now.local
    return param.ds_slices


def storages(param: Any) -> list[Tensor]:
    if is_gathered(param):
        return [param.data]
    copy = zero3.gathered_copy(param) if zero3.is_partitioned(param) else None
    return [slices(param), *([] if copy is None else [_wrapped(param, copy)])]


def is_gathered(param: Any) -> bool:
    return "ds_piece" in vars(param)


def all_gather(param: Any, holder: Hashable) -> None:
    holders = vars(param).setdefault("ds_holders", set())
    if not holders:
        with torch.inference_mode(False):
            value = full_tensor(slices(param)).to(param.device)
            if zero3.is_partitioned(param):  # So that the engine leaves it alone.
                zero3.all_gather(param, __name__)
            param.ds_piece, param.data, param.ds_is_piece = param.data, value, False
            if zero3.is_partitioned(param):
                param.ds_status = param.ds_status
            else:
                guard.unguard(param)
            if param.requires_grad and "ds_refusal" not in vars(param):
                param.ds_refusal = param.register_hook(functools.partial(_require_piece, param.ds_cut.piece_shape))
    holders.add(holder)


def _require_piece(shape: torch.Size, gradient: Tensor) -> None:
    if gradient.shape != shape:
        raise ShardError("A weight that `parallel` divides cannot train inside `dszero.gathered`. Use torch.no_grad().")


def release(param: Any, holder: Hashable) -> None:
    param.ds_holders.discard(holder)
    if not param.ds_holders and is_gathered(param):
        with torch.inference_mode(False):
            param.data = vars(param).pop("ds_piece").copy_(_piece_of(param, param.data))
            _guard(param)
            if zero3.is_partitioned(param):
                zero3.release(param, __name__)


def unshard(module: nn.Module) -> None:
    zero3.remove_state_hooks(module, _STATE_HOOKS)
    for param in filter(cut_of, module.parameters()):
        if refusal := vars(param).get("ds_refusal"):
            refusal.remove()
        if zero3.is_partitioned(param):
            zero3.unshard(nn.ParameterList([param]))
        elif is_sharded(param):
            guard.unguard(param)
            param.data = full_tensor(slices(param)).cpu()
        for name in [name for name in vars(param) if name.startswith("ds_")]:
            delattr(param, name)


def protect(module: nn.Module) -> None:
    """Let `state_dict` and `load_state_dict` cover whole tensors."""
    zero3.remove_state_hooks(module, _STATE_HOOKS)
    for owner in filter(_own, module.modules()):
        owner._register_state_dict_hook(_show_slices)
        owner._register_load_state_dict_pre_hook(_load_pieces, with_module=True)


def _own(module: nn.Module) -> dict[str, Any]:
    return {name: p for name, p in module._parameters.items() if p is not None and is_sharded(p) and not is_gathered(p)}


def _show_slices(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, param in _own(module).items():
        if prefix + name in state:
            state[prefix + name] = guard.with_aliases_noted(param, slices(param))


def _load_pieces(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    for name, param in _own(module).items():
        value, shape = state.get(prefix + name), param.ds_cut.shape
        if isinstance(value, Tensor) and value.shape == shape:
            state[prefix + name] = _piece_of(param, value)
        elif isinstance(value, Tensor):
            rest[-1].append(f"size mismatch for {prefix + name}: it has {value.shape}, and the model has {shape}.")


_STATE_HOOKS = (_show_slices, _load_pieces)
