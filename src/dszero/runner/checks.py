"""Validates a module and its optimizers. Each `*_problems` function yields messages for one `ConfigError`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from dszero.config.memory import StateBytes, format_bytes
from dszero.config.settings import Settings
from dszero.errors import ConfigError, some
from dszero.parallel.sparse_embeddings import sparse_embeddings
from dszero.runner.footprint import Footprint, gathering_bytes
from dszero.runner.replication import ignored_by_ddp
from dszero.state.gradients import parameters_of
from dszero.state.optim.sharding import why_wrong
from dszero.state.params.record import shape_of
from dszero.state.view import ShardView
from dszero.utils.dtypes import DTYPE_NAMES
from dszero.zero import capacity

_DEFAULT_BUDGET = 0.8


def model_problems(module: nn.Module, settings: Settings) -> Iterator[str]:
    trained = {name: param for name, param in module.named_parameters() if param.requires_grad}
    if not trained:
        yield "No parameter of the module requires a gradient. Unfreeze one."
    example = {param.dtype: name for name, param in reversed(trained.items())}
    if (settings.is_model_parallel or settings.compile.method == "deepcompile") and (
        len(example) > 1 or example.keys() - DTYPE_NAMES
    ):
        setting = settings.sharding if settings.is_model_parallel else "compile.method='deepcompile'"
        found = ", ".join(f"{name} is {dtype}" for dtype, name in example.items())
        yield f"{setting} trains parameters of one type, float32, bfloat16 or float16, but {found}. Cast them."
    if (
        settings.is_model_parallel
        or settings.compile.method == "deepcompile"
        or settings.optimizer_sharding == "elementwise"
    ):
        for name in (name for name, layer in sparse_embeddings(module).items() if layer.weight.requires_grad):
            yield f"{name}: sparse gradients work only under plain ZeRO, with whole tensors. Set sparse=False."
    if ignored := ignored_by_ddp(module) & dict(module.named_parameters()).keys():
        yield f"_ddp_params_and_buffers_to_ignore: parameters cannot differ by rank. Remove {some(sorted(ignored))}."


def layout_problems(module: torch.nn.Module, settings: Settings) -> Iterator[str]:
    stage = settings.sharding
    first_at: dict[int, tuple[str, bool]] = {}
    for name, param in module.named_parameters():
        if settings.shards_weights and not shape_of(param).numel():
            yield f"{name} has no elements, which {stage} cannot partition. Make it a buffer."
        elif settings.shards_state and param.data_ptr():
            first, trains = first_at.setdefault(param.data_ptr(), (name, param.requires_grad))
            if first != name and (trains or param.requires_grad):
                yield f"{name} shares memory with {first}, and {stage} would part them. Make them one Parameter."
    for name, child in module.named_modules() if settings.gathers_weights else ():
        if isinstance(child, torch.jit.ScriptModule):
            yield f"{name} is scripted, so {stage} cannot gather for it. Leave it plain, or use stage=2."
            return


def optimizer_problems(view: ShardView, settings: Settings) -> Iterator[str]:
    setting = settings.optimizer_sharding
    for optimizer in view.optimizers:
        if cause := why_wrong(optimizer, setting):
            yield f"optimizer_sharding={setting!r}: {type(optimizer).__name__} {cause}. Remove the setting."


def moved_weights_problems(view: ShardView, settings: Settings, addresses: dict[Any, int]) -> Iterator[str]:
    """Reports optimizers that moved weights. `addresses` are the data pointers from before they were built."""
    for optimizer in view.optimizers if settings.shards_state else ():
        moved = [param for param in parameters_of(optimizer) if addresses.get(param) not in (None, param.data_ptr())]
        if moved and not view.is_elementwise(optimizer):
            yield (
                f"{type(optimizer).__name__} has moved {some(view.names(moved))} into a buffer of its own, and the "
                "engine will move them out again. Turn that option of the optimizer off."
            )


def memory_problems(footprint: Footprint, settings: Settings, free: int, gatherers: list[str]) -> Iterator[str]:
    """Checks that all-gathered gradients fit in `free` device bytes. `gatherers` names the hooks that need them."""
    needed = gathering_bytes(settings, footprint.whole)
    if gatherers and needed > free:
        yield (
            f"gather_gradients: {some(gatherers)} needs {format_bytes(needed)} a rank for whole gradients, and "
            f"{format_bytes(max(free, 0))} will be free. Set gather_gradients=False, and use dszero.tensors.norm, "
            ".read and .update_grads, self.clip_gradients, or dszero.callbacks.GradientMonitor."
        )
    for each in footprint.optimizers if needed > free else ():
        if each.sharding.way == "replicated":
            yield (
                f"optimizer_sharding: {each.name} is replicated, which needs {format_bytes(needed)} a rank beside its "
                f"state, and {format_bytes(max(free, 0))} will be free. "
                + (each.advice or "Use an optimizer whose state can be sharded, such as AdamW or Muon.")
            )


def adaptive_budget(held: StateBytes, given: int | None, device: torch.device, local_ranks: int) -> tuple[int, int]:
    """Returns the per-rank memory budget in bytes, and how much of it the weights and gradients take."""
    floor = held.weights + held.gradients
    total = capacity.total_bytes(device) // (local_ranks if device.type == "cpu" else 1)
    budget = int(_DEFAULT_BUDGET * total) if given is None else given
    setting = f"offload.budget={format_bytes(budget)}"
    fix = "shard over more ranks or at a higher stage."
    if budget > total:
        raise ConfigError(f"{setting} is more than the {format_bytes(total)} that a rank has. Lower it.")
    if 0 < budget < floor:
        raise ConfigError(
            f"{setting} cannot be met: a rank's weights and gradients take {format_bytes(floor)}. Raise it, or set "
            f"it to 0 to move all that can be moved, or {fix}"
        )
    if held.total > total:
        raise ConfigError(
            f"offload.optimizer='adaptive' steps on the device, where that takes {format_bytes(held.total)} of "
            f"{format_bytes(total)}. Use offload.optimizer='cpu', or {fix}"
        )
    return budget, floor
