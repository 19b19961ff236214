"""Computes how many bytes of weights, gradients and optimizer state a run has, and where they are stored."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dszero.config.memory import StateBytes, format_bytes
from dszero.config.settings import Settings
from dszero.distributed.dims import MODEL_PARALLEL, SAME_STAGE, ZERO, ZERO_OF_EXPERTS, ParallelDims
from dszero.runner.optimizer_footprint import OptimizerFootprint
from dszero.state.params import owners
from dszero.state.params.record import model_spec_of, shape_of
from dszero.state.sharded_tensor import local
from dszero.state.view import ShardView
from dszero.utils.dtypes import has_master, master_dtype
from dszero.zero.patches.experts import is_expert


@dataclass(frozen=True)
class Footprint:
    """The size of a run's state once every optimizer has stepped."""

    whole: StateBytes
    held: StateBytes
    """Bytes of state on this rank."""
    places: dict[str, StateBytes]
    """This rank's bytes by location (device, host or disk), in the current Trainer call."""
    disk: int
    optimizers: dict[OptimizerFootprint, int]
    """What this rank holds of each optimizer's whole tensors. Empty if the run shards no state."""

    @classmethod
    def of(
        cls, settings: Settings, dims: ParallelDims, view: ShardView, here: Sequence[nn.Parameter], training: bool
    ) -> "Footprint":
        """Computes the footprint. `here` lists the parameters of this rank's pipeline stage."""
        sizes = {param: shape_of(param).numel() for param in view.module.parameters()}
        optimizers = [OptimizerFootprint.of(each, view.sharding_of(each)) for each in view.optimizers if training]
        slots = {param: count for each in optimizers for param, count in each.flat_slots.items()}
        owning_ranks = dims.size(*SAME_STAGE) if settings.stage else dims.size(*MODEL_PARALLEL)
        by_optimizer = [each.on_a_rank(set(here), owning_ranks) for each in optimizers]
        whole = state_bytes(sizes, slots) + StateBytes(0, 0, sum(each.total for each in optimizers))
        shards = {p: (spec.local_shape if (spec := model_spec_of(p)) else shape_of(p)).numel() for p in here}
        experts = {param: shards.pop(param) for param in here if is_expert(param)}
        held = state_bytes(experts, slots).on_a_rank(settings.stage, dims.size(*ZERO_OF_EXPERTS))
        held += state_bytes(shards, slots).on_a_rank(settings.stage, dims.size(*ZERO))
        held += StateBytes(0, 0, sum(by_optimizer))
        offload = settings.offload
        places = (held if training else StateBytes(held.weights, 0, 0)).by_place(offload.optimizer, offload.parameters)
        # In memory, fp32 weights serve as their own master weights. With NVMe offload, the masters are a copy.
        is_fp32 = all(param.dtype == torch.float32 for param in here if param.requires_grad)
        has_copy = training and offload.optimizer == "nvme" and is_fp32
        return cls(
            whole,
            held,
            places,
            places["disk"].total + held.gradients * has_copy,
            dict(zip(optimizers, by_optimizer, strict=True)) if settings.shards_state else {},
        )

    def growth(self, module: nn.Module, device: torch.device) -> int:
        """Returns the bytes that this rank has yet to allocate on `device`."""
        held = self.places["device"].total + self.places["host"].total * (device.type == "cpu")
        return held - sum(local(owners.stored(param)).nbytes for param in module.parameters())

    def describe(self, settings: Settings) -> Iterator[str]:
        parts = ", ".join(f"{kind} {format_bytes(size)}" for kind, size in dataclasses.asdict(self.held).items())
        yield f"{format_bytes(self.held.total)} of state a rank ({parts})"
        if settings.is_offloaded:
            places = (f"{format_bytes(size.total)} on the {place}" for place, size in self.places.items() if size.total)
            yield f"of that, {', '.join(places)}"
        for optimizer, held in self.optimizers.items():
            yield optimizer.describe(held, gathering_bytes(settings, self.whole))


def gathering_bytes(settings: Settings, state: StateBytes) -> int:
    """Returns the bytes needed to all-gather the gradients. A hook that sees them sees the full weights too."""
    return state.gradients + state.weights * settings.shards_weights


def weight_bytes(params: Iterable[nn.Parameter]) -> int:
    return sum(shape_of(param).numel() * param.element_size() for param in params)


def state_bytes(sizes: Mapping[Any, int], slots: Mapping[Any, float]) -> StateBytes:
    """Returns the state size, given each parameter's element count (`sizes`) and optimizer state tensors (`slots`)."""
    trained = [param for param in sizes if param.requires_grad]
    return StateBytes(
        weights=sum(size * param.element_size() for param, size in sizes.items()),
        gradients=sum(sizes[param] * param.element_size() for param in trained),
        optimizer=round(
            sum(sizes[p] * master_dtype(p.dtype).itemsize * (slots.get(p, 0) + has_master(p)) for p in trained)
        ),
    )
