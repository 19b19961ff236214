"""Saves and loads optimizer state: torch's own state dict, plus parameter names and fp32 master weights."""

import functools
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from dszero.checkpoint import tree
from dszero.checkpoint.pickled import pickle_owned
from dszero.checkpoint.stored import in_memory
from dszero.errors import CheckpointError, some
from dszero.state.gradients import parameters_of
from dszero.state.optim.agreement import require_equal_outside_owners
from dszero.state.optim.flat import is_per_element
from dszero.state.params.record import shape_of
from dszero.state.view import ShardView
from dszero.utils.deferred import DeferredTensor
from dszero.zero.optim.replicated import as_stepped


def optimizer_state(view: ShardView, optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """Adds parameter names and master weights to `state`, the optimizer's own state dict."""
    state = _storable(view, optimizer, state)
    name_of: dict[Tensor, str] = {param: name for name, param in view.module.named_parameters()}
    if _has_torchs_format(state):
        numbered = zip(_numbers(state), parameters_of(optimizer), strict=True)
        state = {**state, "param_names": {number: name_of[param] for number, param in numbered if param in name_of}}
    masters = {name_of[p]: view.masters[p].detach() for p in parameters_of(optimizer) if p in view.masters}
    return {**state, "master_weights": masters} if masters and state else state


def _storable(view: ShardView, optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    sharding = view.sharding_of(optimizer)
    if sharding.way == "tensor" and sharding.finest is None:
        require_equal_outside_owners(optimizer, state)
    return pickle_owned(state) if sharding.way == "tensor" else state


def load_optimizer_state(view: ShardView, optimizer: Optimizer, saved: dict[str, Any]) -> dict[Tensor, Tensor]:
    """Loads `saved` and returns its master weights. Per-element state stays on disk until the view shards it."""
    if not _has_torchs_format(saved):  # A wrapper may have a format of its own.
        if saved:
            _load(view, optimizer, saved)
        masters = saved.get("master_weights", {})
        params = view.module.named_parameters()
        return {p: masters[name] for name, p in params if name in masters and masters[name].shape == shape_of(p)}
    owners = _owners_by_name(view, optimizer, saved) or _owners_by_position(optimizer, saved)
    numbers = {param: number for number, param in enumerate(parameters_of(optimizer))}
    states = {owners[number]: state for number, state in saved.get("state", {}).items() if number in owners}
    others = {key: value for key, value in saved.get("state", {}).items() if key not in owners}
    # torch would copy these in full and cast them to the weight's dtype. A wrapper may pass its state on.
    is_sharded = view.is_elementwise(optimizer)
    held_back = {
        param: {
            key: value for key, value in state.items() if is_sharded and is_per_element(key, value, shape_of(param))
        }
        for param, state in states.items()
    }
    rest = {numbers[p]: {k: v for k, v in state.items() if k not in held_back[p]} for p, state in states.items()}
    groups = [
        {**group, "params": [numbers[param] for param in own["params"]]}
        for group, own in zip(saved["param_groups"], optimizer.param_groups, strict=True)
    ]
    ordinary = _load(view, optimizer, {**saved, "state": rest | others, "param_groups": groups})
    for param in states if is_sharded else ():
        exact = {key: value for key, value in ordinary["state"][numbers[param]].items() if isinstance(value, Tensor)}
        optimizer.state[param].update({**exact, **held_back[param]})

    masters = saved.get("master_weights", {})
    names = saved.get("param_names", {})
    found = {owners[number]: masters[name] for number, name in names.items() if name in masters}
    return {param: master for param, master in found.items() if master.shape == shape_of(param)}


def _load(view: ShardView, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    ordinary = {key: value for key, value in saved.items() if key not in ("param_names", "master_weights")}
    way = view.sharding_of(optimizer).way
    ordinary = tree.replace(ordinary, lambda _, tensor: _deferred(tensor) if way == "tensor" else in_memory(tensor))
    with nullcontext() if way == "elementwise" else as_stepped(view, optimizer):
        optimizer.load_state_dict(ordinary)
    return ordinary


def _deferred(tensor: Tensor) -> Tensor:
    """Only the optimizer knows whose state a saved tensor is. So it passes through unread, for its owner to read."""
    if not tensor.ndim:
        return in_memory(tensor).clone()
    return DeferredTensor(functools.partial(in_memory, tensor), tensor.shape, tensor.dtype, tensor.device)


def require_fitting_shapes(view: ShardView) -> None:
    """Rejects state whose shape differs from its parameter's, since it would be mistaken for a rank's shard."""
    assert view.engine is not None
    for optimizer in filter(view.is_elementwise, view.optimizers):
        for param, state in optimizer.state.items():
            shard = view.engine.shards.get(param)
            for key, value in state.items() if shard and shard.split else ():
                if isinstance(value, Tensor) and value.numel() > 1 and value.shape != shape_of(param):
                    raise CheckpointError(
                        f"The checkpoint's {key} for {view.names([param])[0]} has the shape {tuple(value.shape)}, but "
                        f"the parameter has {tuple(shape_of(param))}. Give the optimizer its parameters as it had them."
                    )


def _has_torchs_format(state: dict[str, Any]) -> bool:
    groups = state.get("param_groups")
    is_listed = isinstance(groups, list) and all(isinstance(group, dict) and "params" in group for group in groups)
    return is_listed and isinstance(state.get("state", {}), dict)


def _numbers(state: dict[str, Any]) -> list[int]:
    return [number for group in state["param_groups"] for number in group["params"]]


def _owners_by_name(view: ShardView, optimizer: Optimizer, saved: dict[str, Any]) -> dict[int, Tensor] | None:
    """Matches saved state to parameters by name, or returns None: plain Lightning saves none, and hooks may rename."""
    params = dict(view.module.named_parameters(remove_duplicate=False))
    names = saved.get("param_names", {})
    if not all(names.get(number) in params for number in _numbers(saved)):
        return None
    groups = [[params[names[number]] for number in group["params"]] for group in saved["param_groups"]]
    for members in groups[len(optimizer.param_groups) :]:  # The saved run called `add_param_group`.
        if set(members).isdisjoint(parameters_of(optimizer)):
            optimizer.add_param_group({"params": members})
    if len(groups) != len(optimizer.param_groups):
        return None
    for index, (saved_members, own) in enumerate(zip(map(set, groups), optimizer.param_groups, strict=True)):
        added = {param for param in own["params"] if param.requires_grad} - saved_members
        if differing := added | (saved_members - set(own["params"])):
            raise CheckpointError(
                f"Group {index} of the optimizer differs from the checkpoint's in {some(view.names(differing))}. "
                "Restore the groups, or load the weights alone with load_from_checkpoint."
            )
    return {number: params[name] for number, name in names.items()}


def _owners_by_position(optimizer: Optimizer, saved: dict[str, Any]) -> dict[int, Tensor]:
    saved_sizes, sizes = (
        [len(g["params"]) for g in groups] for groups in (saved["param_groups"], optimizer.param_groups)
    )
    if saved_sizes != sizes:
        raise CheckpointError(
            f"The checkpoint's optimizer has groups of {saved_sizes} parameters, and this one has {sizes}. "
            "Restore the groups, or load the weights alone with load_from_checkpoint."
        )
    return dict(zip(_numbers(saved), parameters_of(optimizer), strict=True))


def numbered_optimizer_state(view: ShardView, optimizer: Optimizer) -> dict[str, Any]:
    """Returns the optimizer's state dict, with master weights by position. For Fabric, whose models have no names."""
    params = enumerate(parameters_of(optimizer))
    masters = {number: view.masters[param].detach() for number, param in params if param in view.masters}
    state = _storable(view, optimizer, optimizer.state_dict())
    return {**state, "master_weights": masters} if masters else state


def load_numbered_optimizer_state(view: ShardView, optimizer: Optimizer, saved: dict[str, Any]) -> dict[Tensor, Tensor]:
    """Loads what `numbered_optimizer_state` returned, and returns its master weights."""
    load_optimizer_state(view, optimizer, {key: value for key, value in saved.items() if key != "param_names"})
    masters = saved.get("master_weights", {})
    return {param: masters[number] for number, param in enumerate(parameters_of(optimizer)) if number in masters}
