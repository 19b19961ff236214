"""Builds the optimizer and the scheduler that a DeepSpeed config describes."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from dszero.config.document import Document
from dszero.config.validate import AUTO
from dszero.errors import ConfigError, nearest, raise_problems
from dszero.zero.runtime import import_deepspeed

_TORCH_OPTIMIZERS = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer
}


def build_optimizer(document: Document, params: Iterable[torch.Tensor]) -> Optimizer:
    """Builds the torch equivalent of the configured optimizer, because DeepSpeed's fused ones need a compiler."""
    kind = _choose(document, "optimizer", _TORCH_OPTIMIZERS)
    arguments = dict(document.get("optimizer.params", {}))
    if kind in (torch.optim.Adam, torch.optim.AdamW):
        decoupled = arguments.pop("adam_w_mode", True) or kind is torch.optim.AdamW
        kind = torch.optim.AdamW if decoupled else torch.optim.Adam
        if not arguments.pop("torch_adam", False):
            arguments.setdefault("weight_decay", 0.0)
        if arguments.get("bias_correction") is True:
            del arguments["bias_correction"]
    return _construct(document, "optimizer", kind, [p for p in params if p.requires_grad], arguments, {})


def build_scheduler(
    document: Document, optimizer: Optimizer, total_steps: Callable[[], float], device: torch.device
) -> Any:
    schedules = import_deepspeed(device).runtime.lr_schedules
    kind = _choose(document, "scheduler", {name: getattr(schedules, name) for name in schedules.VALID_LR_SCHEDULES})
    arguments = dict(document.get("scheduler.params", {}))
    sources = {"warmup_min_lr": 0.0, "warmup_max_lr": [group["lr"] for group in optimizer.param_groups]}
    if arguments.get("total_num_steps") == AUTO and 0 < (steps := total_steps()) < float("inf"):
        sources["total_num_steps"] = int(steps)
    return _construct(document, "scheduler", kind, optimizer, arguments, sources)


def _choose(document: Document, section: str, kinds: dict[str, Any]) -> Any:
    name = document.get(f"{section}.type")
    for known, kind in kinds.items():
        if known.lower() == name.lower():
            return kind
    match = nearest(name, kinds)
    fix = f"Did you mean {match}?" if match else f"Return the {section} from configure_optimizers instead."
    raise ConfigError(f"{document.where(f'{section}.type')}: dszero cannot build {name!r}. {fix}")


def _construct(
    document: Document, section: str, kind: Any, first: Any, arguments: dict[str, Any], sources: dict[str, Any]
) -> Any:
    known = list(inspect.signature(kind).parameters)[1:]
    problems = []
    for key, value in arguments.items():
        where = document.where(f"{section}.params.{key}")
        if key not in known:
            match = nearest(key, known)
            problems.append(
                f"{where}: {kind.__name__} does not take it. " + (f"Did you mean {match}?" if match else "Remove it.")
            )
        elif value == AUTO and key not in sources:
            problems.append(f'{where}: "auto" has no source here. Write the value.')
    raise_problems(problems)
    try:
        return kind(first, **{key: sources[key] if value == AUTO else value for key, value in arguments.items()})
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{document.where(f'{section}.params')}: {error}. Fix the section.") from None
