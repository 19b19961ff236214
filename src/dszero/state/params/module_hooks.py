"""Makes `state_dict`, `load_state_dict` and `to` work on a module with sharded parameters."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from dszero.state.params import zero3
from dszero.state.params.owners import Owner, owner_of
from dszero.state.params.record import record_of, spec_of
from dszero.state.unguarded import guarded, unguarded


def install(root: nn.Module) -> None:
    """Installs the hooks on modules that currently have a sharded parameter, and removes them from all others."""
    for number, param in enumerate(root.parameters()):
        if spec_of(param):
            record_of(param).number = number
    for module in root.modules():
        _remove(module)
        if any(_sharded(module)):
            module.register_state_dict_pre_hook(_before_save)
            module._register_state_dict_hook(_after_save)
            module._register_load_state_dict_pre_hook(_before_load, with_module=True)
            module.register_load_state_dict_post_hook(_after_load)
            vars(module).setdefault("_apply", functools.partial(_apply_to_storage, module))


def _remove(module: nn.Module) -> None:
    registered = (
        (module._state_dict_pre_hooks, _before_save),
        (module._state_dict_hooks, _after_save),
        (module._load_state_dict_pre_hooks, _before_load),
        (module._load_state_dict_post_hooks, _after_load),
    )
    for hooks, ours in registered:
        for key in [key for key, hook in hooks.items() if getattr(hook, "hook", hook) is ours]:
            del hooks[key]
    if getattr(vars(module).get("_apply"), "func", None) is _apply_to_storage:
        del module._apply


def _sharded(module: nn.Module) -> Iterator[tuple[str, Tensor, Owner]]:
    for name, param in module._parameters.items():
        if param is not None and (owner := owner_of(param)):
            yield name, param, owner


def _apply_to_storage(module: nn.Module, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> nn.Module:
    """Makes `module.to(...)` and similar methods convert this rank's shards."""

    def convert(tensor: Tensor) -> Tensor:
        with unguarded() if owner_of(tensor) else guarded():  # The user's own tensor subclasses keep their behaviour.
            converted = fn(tensor)
        if converted.dtype == tensor.dtype or not zero3.is_partitioned(tensor):
            return converted
        zero3.cast_partition(tensor, converted.dtype)
        return fn(tensor)

    with unguarded():
        return type(module)._apply(module, convert, *args, **kwargs)


def _before_save(module: nn.Module, *_: Any) -> None:
    for _name, param, _owner in _sharded(module):
        record_of(param).is_being_saved = True


def _after_save(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, param, owner in _sharded(module):
        record_of(param).is_being_saved = False
        if prefix + name in state and (value := owner.for_state_dict(param)) is not None:
            state[prefix + name] = value


def _before_load(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, param, owner in _sharded(module):
        if isinstance(value := state.get(prefix + name), Tensor):
            state[prefix + name] = owner.before_load(param, value)


def _after_load(module: nn.Module, _: Any) -> None:
    for _name, param, owner in _sharded(module):
        owner.after_load(param)
