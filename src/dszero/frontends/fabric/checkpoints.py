"""Implements `fabric.save` and `fabric.load`. A `full` checkpoint is the file that DDP would write."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from dszero.checkpoint import optimizers, tree
from dszero.checkpoint.stored import in_memory
from dszero.distributed import ranks
from dszero.frontends.fabric.models import Wrapped
from dszero.namespaces import fabric
from dszero.state.view import ShardView


def to_save(
    state: Mapping[str, Any], filters: Mapping[str, Callable[[str, Any], bool]], view: ShardView
) -> dict[str, Any]:
    view.require_present()
    view.recall_state()
    view.send_local_writes()
    checkpoint: dict[str, Any] = {}
    for key, value in state.items():
        if isinstance(value, Optimizer):
            saved = optimizers.numbered_optimizer_state(view, value)
        else:
            saved = _unwrapped(value).state_dict() if _is_stateful(value) else value
        fabric.strategies.strategy._apply_filter(key, dict(filters), saved, checkpoint)
    return checkpoint


def restore(checkpoint: dict[str, Any], state: Any, strict: bool, view: ShardView) -> dict[str, Any]:
    """Loads `checkpoint` into the objects of `state`, and returns the entries that are left."""
    if isinstance(state, nn.Module | Optimizer):
        return restore({"": checkpoint}, {"": state}, strict, view)
    state = state or {}
    fabric.strategies.strategy._validate_keys_for_strict_loading(state.keys(), checkpoint.keys(), strict)
    view.send_local_writes()
    masters: dict[Tensor, Tensor] = {}
    has_optimizer = False
    for key in [key for key in state if key in checkpoint]:
        target = state[key]
        saved = checkpoint.pop(key)
        if isinstance(target, nn.Module):
            _unwrapped(target).load_state_dict(saved, strict=strict)
        elif isinstance(target, Optimizer) and view.engine is not None and target in view.optimizers:
            has_optimizer = True
            with ranks.failing_together():
                masters |= optimizers.load_numbered_optimizer_state(view, target, saved)
        elif _is_stateful(target):
            target.load_state_dict(_read(saved))
        else:
            state[key] = _read(saved)
    if has_optimizer:
        optimizers.require_fitting_shapes(view)
        view.place_optimizer_state(masters)
    return _read(checkpoint)


def _read(node: Any) -> Any:
    return tree.once_each(node, in_memory)


def _is_stateful(value: Any) -> bool:
    return isinstance(value, fabric.utilities.types._Stateful)


def _unwrapped(value: Any) -> Any:
    return value.module if isinstance(value, Wrapped) else value
