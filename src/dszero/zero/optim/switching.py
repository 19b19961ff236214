"""Runs an optimizer's `train()` and `eval()`, with which a schedule-free optimizer rewrites the weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dszero.distributed import order
from dszero.state.gradients import parameters_of
from dszero.state.optim.sharding import with_inner
from dszero.state.optim.whole import state_tensors
from dszero.state.params.record import is_on_stages
from dszero.state.view import ShardView
from dszero.utils.dtypes import has_master, master_dtype
from dszero.utils.patching import replaced
from dszero.zero.optim.stand_ins import redirected

SWITCHES = ("train", "eval")


def can_switch(optimizer: Optimizer) -> bool:
    return any(callable(getattr(type(each), name, None)) for each in with_inner(optimizer) for name in SWITCHES)


def switch(view: ShardView, optimizer: Optimizer, method: Callable[[], Any]) -> Any:
    """Calls `method` with each parameter standing for its fp32 master, on the device of the state.

    All ranks run all of it, on sharded tensors, so it may couple them in any way.
    """
    view.require_present()
    view.recall_state()
    view.send_local_writes()
    device = next((each.device for each in state_tensors(optimizer) if each.ndim), None)
    # A pipeline stage's own weights are plain tensors, so that stage would not join an all-gather.
    params = [
        param
        for param in parameters_of(optimizer)
        if device and param in view.params and (is_on_stages(param) or has_master(param) or param.device != device)
    ]
    is_running = order.can_meet()

    def master_of(param: Tensor) -> Tensor:
        value = view.master(param) if is_running else view.weight(param)
        return value.to(device, master_dtype(param.dtype), copy=True)

    with torch.inference_mode(False), torch.no_grad():
        with redirected(params, master_of) as masters, replaced(view, "in_optimizer", True):
            result = method()
        for param, master in masters.items():
            for target in view.storages_of_weight(param):
                view.assign(target, master)
        view.send_local_writes()
    return result
