"""Reads and writes weights, gradients and optimizer state in the same way at every ZeRO stage and precision.

`what` is "weight" (the fp32 master), "grad" (averaged over the ranks, and unscaled), or a key of the optimizer's state
such as "exp_avg". Every rank must make the same calls, except for `local=True` reads of what is in flat shards.

Under any other strategy, the functions act on the plain parameters, so one callback works with and without dszero.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_map_only

from dszero.distributed import ranks
from dszero.errors import ShardError, nearest
from dszero.state import norms as _norms
from dszero.state import offloading
from dszero.state import sharded_tensor as _sharded
from dszero.state.flat_shard import covers
from dszero.state.gradients import set_gradient
from dszero.state.optim.flat import is_per_element
from dszero.state.optim.sharding import with_inner
from dszero.state.optim.whole import plain_parts, state_tensors
from dszero.state.owned_tensor import OwnedTensor
from dszero.state.params import owners
from dszero.state.params.record import shape_of
from dszero.state.sharded_tensor import ShardedTensor
from dszero.state.view import ShardView, view_of

__all__ = [
    "ShardedTensor", "gathered", "held", "local_slice", "norm", "norms", "offloaded", "read", "shape", "shard",
    "sharded", "state_bytes", "update_grads", "write",
]  # fmt: skip

Parameters = nn.Module | Tensor | Iterable[Tensor]


def read(param: Tensor, what: str = "weight", local: bool = False, *, optimizer: Optimizer | None = None) -> Any:
    """Returns a copy of the full tensor or, with `local`, of this rank's flat shard. Floats are upcast to fp32.

    The gradient of a frozen or unused parameter is None. A counter such as "step" is returned unchanged.
    """
    view = view_of(param)
    if view and not local:
        view.send_local_writes()
    value = _find(view, param, what, optimizer)
    if not is_per_element(what, value, shape(param)):
        return tree_map_only(Tensor, lambda each: _sharded.full_tensor(each).clone(), value)
    if isinstance(value, OwnedTensor):
        value = _sharded.full_tensor(value)
        value = value.dequantize() if is_traceable_wrapper_subclass(value) else value
    part = _local_slice_of(view, param, what, value) if local else _sharded.full_tensor(value)
    return part.detach().to(
        torch.promote_types(part.dtype, torch.float32) if part.is_floating_point() else part.dtype, copy=True
    )


def write(param: Tensor, what: str, value: Any, local: bool = False, *, optimizer: Optimizer | None = None) -> None:
    """Sets the full tensor or, with `local`, this rank's flat shard. A weight is set in both master and module.

    The ranks exchange local writes before the next step, read or checkpoint. Only under a pipeline or `parallel` may
    the write itself communicate.
    """
    view = view_of(param)
    current = _find(view, param, what, optimizer)
    if what not in ("weight", "grad") and not is_per_element(what, current, shape(param)):
        state = _state(view, param, what, optimizer)
        if isinstance(current, Tensor):
            value = torch.as_tensor(value).to(current.device, current.dtype, copy=True)
        state[what] = value
        return
    own = local_slice(param)
    expected = torch.Size([own.stop - own.start]) if local else shape(param)
    if not isinstance(value, Tensor) or value.shape != expected:
        got = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"Expected a tensor of shape {tuple(expected)} for {what!r}, got {got}.")
    if what == "grad" and current is None:
        if not param.requires_grad:
            raise ShardError("This parameter is frozen, so it has no gradient to write. Unfreeze it first.")
        device = view.engine.device if view and view.engine else param.device
        set_gradient(param, current := torch.zeros(shape(param), dtype=param.dtype, device=device))
    if view is None:
        (param.data if what == "weight" else current).copy_(value.detach().view(shape(param)))
        return
    value = ShardedTensor(value.detach(), view.shard_spec_of(param), shape(param)) if local else value.detach()
    for target in view.storages_of_weight(param) if what == "weight" else [current]:
        view.assign(target, value)
    if not local:
        view.send_local_writes()


def update_grads(params: Parameters, fn: Callable[..., Tensor | None], local: bool = False) -> None:
    """Replaces each gradient with `fn(grad)`, or with `fn(grad, param)` if `fn` needs two arguments.

    `fn` may instead edit `grad` in place and return None. It receives one full gradient at a time. If it is
    element-wise, pass `local=True`: it then receives this rank's shard, and nothing is all-gathered.
    """
    for param in _listed(params):
        gradient = read(param, "grad", local)
        if gradient is not None:
            result = fn(gradient, param) if _needs_two_arguments(fn) else fn(gradient)
            write(param, "grad", gradient if result is None else result, local)


def norm(params: Parameters, what: str = "grad", order: float = 2, *, optimizer: Optimizer | None = None) -> Tensor:
    """Returns the total norm over `params`, computed from the shards with one collective. Tied weights count once."""
    found = [sharded(param, what, optimizer=optimizer) for param in _listed(params) if _may_have(param, what)]
    return _norms.total_norm([tensor for tensor in found if tensor is not None], float(order))


def norms(tensors: Sequence[Tensor], order: float = 2) -> Tensor:
    """Returns the norm of each tensor, sharded or full, with one collective. Order 0 counts the non-zero elements."""
    return _norms.norms(tensors, float(order))


def sharded(param: Tensor, what: str = "weight", *, optimizer: Optimizer | None = None) -> Any:
    """Returns what `read` would, but as a `ShardedTensor`, without communication and, where possible, without a copy.

    The result may alias the live state, so do not edit it. Element-wise ops on it return `ShardedTensor`s, which
    `write` and `norms` accept, and which can be checkpointed through a callback's `state_dict`.
    """
    view = view_of(param)
    value = _find(view, param, what, optimizer)
    return _as_sharded(view, param, value) if is_per_element(what, value, shape(param)) else value


def shard(value: Tensor, like: Tensor) -> Tensor:
    """Returns `value`, full or sharded in any way, as an fp32 tensor with the current sharding of parameter `like`."""
    view = view_of(like)
    split = view.shard_spec_of(like) if view else None
    device = view.weight(like).device if view else like.device
    if isinstance(value, ShardedTensor) and (value.split, value.device, value.dtype) == (split, device, torch.float32):
        return value
    if split is None and type(value) is Tensor:
        return value.to(device, torch.float32)
    return _sharded.resharded(value, split, device, torch.float32)


def held(tensor: Tensor) -> Tensor:
    """Returns what this rank stores of `tensor`: its flat shard, or `tensor` itself if it is not sharded.

    Of state that is sharded by owner, that is all of it on the owner, and an empty tensor elsewhere.
    """
    return _sharded.local(tensor)


def shape(param: Tensor) -> torch.Size:
    """Returns the parameter's full shape, however it is sharded."""
    return shape_of(param)


def local_slice(param: Tensor) -> slice:
    """Returns this rank's slice of the flattened parameter. The ranks' slices cover it exactly once."""
    view = view_of(param)
    return view.shard_spec_of(param).of(ranks.rank()) if view else slice(0, param.numel())


def state_bytes(module: nn.Module, optimizers: Iterable[Optimizer]) -> dict[str, int]:
    """Returns the bytes of "weights", "gradients" and "optimizer" state (including fp32 masters) now on this rank."""
    params = list(module.parameters())
    view = view_of(params[0]) if params else None
    states = [part for optimizer in optimizers for each in state_tensors(optimizer) for part in plain_parts(each)]
    kinds: dict[str, list[Any]] = {
        "weights": [owners.stored(param) for param in params],
        "gradients": [param.grad for param in params],
        "optimizer": [*states, *(view.masters.values() if view else ())],
    }
    return {
        kind: sum(_sharded.local(t).nbytes for t in tensors if isinstance(t, Tensor) and not t.is_sparse)
        for kind, tensors in kinds.items()
    }


@contextmanager
def gathered(module: Parameters, grads: bool = False) -> Iterator[None]:
    """All-gathers `p.data`, and with `grads` also `p.grad`, into plain full tensors, and writes edits back on exit.

    Every rank must enter the block and make the same edits. Inside it, the module runs without collectives.
    """
    params = _listed(module)
    view = view_of(params[0]) if params else None
    if view is None:
        yield
        return
    for param in params if grads else ():
        _require_gradient(view, param)
    with view.gathered([module] if isinstance(module, nn.Module) else [], params, grads):
        yield


@contextmanager
def offloaded(trainer: Any, include: str | Iterable[str] = ("optimizer", "master", "gradients")) -> Iterator[None]:
    """Moves state to the host to free device memory for generation or evaluation, and restores it on exit.

    `include` names any of "optimizer", "master", "gradients" and "weights". Without its weights the module cannot run.
    """
    kinds = [include] if isinstance(include, str) else list(include)
    if unknown := [kind for kind in kinds if kind not in offloading.KINDS]:
        raise ValueError(f"Cannot offload {unknown[0]!r}. Choose from {', '.join(offloading.KINDS)}.")
    view = getattr(trainer.strategy, "shard_view", None)
    if view is None:
        raise ShardError("dszero.offloaded needs a Trainer that is running with the dszero strategy.")
    with offloading.on_host(view, kinds):
        yield


def _listed(params: Parameters) -> list[Tensor]:
    if isinstance(params, nn.Module):
        return list(params.parameters())
    return [params] if isinstance(params, Tensor) else list(dict.fromkeys(params))


def _local_slice_of(view: ShardView | None, param: Tensor, what: str, value: Tensor) -> Tensor:
    if view and what not in ("weight", "grad"):  # Only its owner may have it.
        return _sharded.local_shard(value, view.shard_spec_of(param))
    return _sharded.local(_as_sharded(view, param, value)).reshape(-1)


def _as_sharded(view: ShardView | None, param: Tensor, value: Tensor) -> Tensor:
    if view is None or isinstance(value, OwnedTensor):
        return value
    split = view.shard_spec_of(param)
    if isinstance(value, ShardedTensor):
        recut = value.split != split and covers(value.split, split)
        return ShardedTensor(_sharded.local_shard(value, split), split, value.shape) if recut else value
    return ShardedTensor(_sharded.local_shard(value.to_dense(), split), split, value.shape)


def _find(view: ShardView | None, param: Tensor, what: str, optimizer: Optimizer | None) -> Any:
    if view:
        view.require_all_ranks()
        view.recall_state()
    if what == "weight":
        return view.master(param) if view else param.data
    if what == "grad":
        if view:
            _require_gradient(view, param)
        return param.grad
    return _state(view, param, what, optimizer)[what]


def _may_have(param: Tensor, what: str) -> bool:
    """Whether `param` should have `what`. A frozen or unused parameter has no optimizer state when others do."""
    view = view_of(param)
    if what in ("weight", "grad") or view is None:
        return True
    states = [inner.state for optimizer in view.optimizers for inner in with_inner(optimizer)]
    return any(state.get(param) for state in states) or not any(states)


def _require_gradient(view: ShardView, param: Tensor) -> None:
    covered = view.engine is not None and param in view.engine.shards
    if not (param in view.readable if covered else view.readable):
        raise ShardError(
            "Gradients are complete only between the last backward of an accumulation window and the optimizer's "
            "step. Use on_before_optimizer_step or, in manual optimization, the lines between manual_backward and step."
        )


def _state(view: ShardView | None, param: Tensor, key: str, optimizer: Optimizer | None) -> dict[str, Any]:
    optimizers = [optimizer] if optimizer else view.optimizers if view else []
    states = [inner.state[param] for each in optimizers for inner in with_inner(each) if inner.state.get(param)]
    for state in states:
        if key in state:
            return state
    known = ["weight", "grad", *(name for state in states for name in state)]
    match = nearest(key, known)
    hint = f"Did you mean {match!r}?" if match else "An optimizer makes its state at the parameter's first step."
    raise ShardError(f"This parameter has no {key!r}, only {', '.join(known)}. {hint}")


def _needs_two_arguments(fn: Callable[..., Any]) -> bool:
    try:
        inspect.signature(fn).bind(None)
    except TypeError:
        return True
    except ValueError:  # A built-in, such as torch.sign, has no signature.
        return False
    return False
