"""Lets a module be copied and pickled while ZeRO-3 runs it."""

import functools
from collections import OrderedDict
from typing import Any

from torch import nn

from dszero.utils.patching import Changes, OwnHook, replaced
from dszero.zero.patches.registry import patch

LEFT_ON_MODULES = {
    "_external_params", "_original_parameters", "_z3_leaf", "all_parameters", "applied_pre_backward_ref_cnt",
    "ds_external_parameters", "ds_grads_remaining", "ds_id", "ds_inflight_param_registry", "ds_model_granularity",
    "ds_recompute_parameters", "post_bwd_fn", "pre_bwd_fn",
}  # fmt: skip


@patch
def picklable_modules(root: nn.Module) -> Changes:
    """Stage 3 puts local classes and closures on each module, even on one without parameters, such as a metric."""
    for module in root.modules():
        yield replaced(module, "__getstate__", functools.partial(_users_state, module))


def _users_state(module: nn.Module) -> Any:
    state = type(module).__getstate__(module)
    if not isinstance(state, dict):
        return state
    state = {name: value for name, value in state.items() if name not in LEFT_ON_MODULES and not _is_ours(value)}
    for name, value in state.items():
        if name == "_parameters":
            state[name] = dict(dict.items(value))
        elif name.endswith("_hooks") and isinstance(value, OrderedDict):
            state[name] = OrderedDict((key, hook) for key, hook in value.items() if not _is_ours(hook))
    return state


def _is_ours(value: Any) -> bool:
    if isinstance(value, OwnHook):
        return True
    if isinstance(value, functools.partial):
        value = value.func
    elif isinstance(value, nn.modules.module._WrappedHook):
        value = value.hook
    return getattr(value, "__module__", None) in (__name__, "dszero.state.params.module_hooks")
