"""Implements `stage="auto"`: picks the fastest settings that fit in memory and agree with the user's own."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from lightning_utilities.core.rank_zero import rank_zero_info
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from dszero.config.choosing import applied, keeping_to
from dszero.config.estimates import Choice, Machine
from dszero.config.memory import format_bytes
from dszero.config.memory_plan import MemoryPlan
from dszero.config.settings import Settings
from dszero.distributed import ranks
from dszero.distributed.dims import ParallelDims
from dszero.errors import ConfigError
from dszero.frontends.trainer import checks
from dszero.namespaces import Trainer, TrainerFn
from dszero.planning.planner import free_disk_bytes
from dszero.planning.profiling import profile_of
from dszero.state.params import owners
from dszero.state.sharded_tensor import local
from dszero.utils.rng import preserved_rng
from dszero.zero import capacity
from dszero.zero.offload.swap import folder_problem

_HOST = torch.device("cpu")


def choose(trainer: Trainer, settings: Settings) -> Settings:
    """Chooses the settings on rank 0, for the rank with the least free memory. Every rank must call this."""
    training = trainer.state.fn == TrainerFn.FITTING
    with preserved_rng(_HOST):
        batch = example_batch(trainer.fit_loop._data_source.dataloader()) if training else None
    machine = _machine(trainer, settings)
    choice = None
    with ranks.failing_together():
        if (path := settings.offload.nvme_path) and (problem := folder_problem(Path(path).expanduser(), 0)):
            raise ConfigError(f"offload.nvme_path={path}: {problem}.")
        if ranks.rank() == 0:
            on_gpu = not machine.is_host_the_device
            module = trainer.lightning_module
            dims = ParallelDims.of(settings.parallel, trainer.world_size)
            precision = trainer.precision
            window = trainer.accumulate_grad_batches
            profile, notes = profile_of(
                module, batch, precision, window, on_gpu, dims, training, settings.optimizer_sharding
            )
            plan = MemoryPlan(profile, machine, notes, lambda each: _adapted(each, settings, trainer, training))
            choice = plan.require_best().choice
            rank_zero_info(_explanation(plan))
    return applied(ranks.broadcast_object(choice), settings)  # type: ignore[arg-type]


def note_if_out_of_memory(error: BaseException) -> None:
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
        note = "dszero: run `dszero plan` or dszero.plan(module, batch) for settings that fit, or use stage='auto'."
        error.__notes__ = [*getattr(error, "__notes__", ()), note]
        if sys.version_info < (3, 11):  # Python 3.10 does not print exception notes.
            print(note, file=sys.stderr)


def example_batch(loaders: Any) -> Any:
    """Returns a batch like the loader's first, or None if fetching one might consume it."""
    if hasattr(loaders, "example_batch"):
        return loaders.example_batch()
    if isinstance(loaders, DataLoader):
        size = getattr(loaders.batch_sampler, "batch_size", None)
        data = loaders.dataset
        if isinstance(data, IterableDataset) or size is None:
            return None
        return loaders.collate_fn([data[index] for index in range(min(size, len(data)))])  # type: ignore[arg-type]
    inner = loaders.values() if isinstance(loaders, Mapping) else loaders if isinstance(loaders, Sequence) else ()
    if inner and all(isinstance(each, DataLoader) for each in inner):
        return apply_to_collection(loaders, DataLoader, example_batch)
    return loaders[0] if isinstance(loaders, Sequence | Tensor) and len(loaders) else None


def _machine(trainer: Trainer, settings: Settings) -> Machine:
    device = trainer.strategy.root_device
    sharers = trainer.num_devices
    weights = [local(owners.stored(param)) for param in trainer.lightning_module.parameters()]

    def room(where: torch.device) -> int:
        """Returns the free bytes plus those of the weights, because the plan counts the weights itself."""
        taken = sum(weight.nbytes for weight in weights if weight.device == where)
        return capacity.free_bytes(where) // (sharers if where == _HOST else 1) + taken

    own = room(device), room(_HOST), free_disk_bytes(settings.offload.nvme_path) // sharers
    on_device, on_host, on_disk = map(min, zip(*ranks.all_gather_object(own), strict=True))
    return Machine(
        devices=trainer.world_size, device=on_device, host=on_host, disk=on_disk, is_host_the_device=device == _HOST
    )


def _adapted(choice: Choice, settings: Settings, trainer: Trainer, training: bool) -> Choice | None:
    """Adapts `choice` to the settings. Only the user may choose a pipeline, since it changes the data sharding."""
    kept = keeping_to(settings, choice)
    if kept is None or kept.stages != settings.pipeline.stages:
        return None
    return None if training and any(checks.callback_problems(trainer, applied(kept, settings))) else kept


def _explanation(plan: MemoryPlan) -> str:
    best = plan.require_best()
    candidates = plan.candidates
    settings = " ".join(each.removeprefix("strategy.") for each in best.choice.overrides())
    lines = [
        f"dszero: chose {settings}, the fastest that fits: it needs about {format_bytes(best.device)} of the "
        f"{format_bytes(plan.machine.device)} that a rank has"
    ]
    if place := candidates.index(best):
        faster = candidates[place - 1]
        settings = " ".join(each.removeprefix("strategy.") for each in faster.choice.overrides())
        lines.append(f"{settings} would need {format_bytes(faster.device)}")
    return "\ndszero:   ".join([*lines, *plan.notes])
