"""Computes how many bytes of weights, gradients and optimizer state a run has, and where they are stored."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dszero.config.memory import StateBytes, format_bytes
from dszero.config.settings import Settings
from dszero.distributed.dims import SAME_SHARD, SAME_STAGE, ParallelDims
from dszero.state import elementwise
from dszero.state.params import owners
from dszero.state.params.record import model_spec_of, shape_of
from dszero.state.sharded_tensor import local
from dszero.state.view import ShardView
from dszero.utils.dtypes import has_master, master_dtype


@dataclass(frozen=True)
class Footprint:
    """The size of a run's state once every optimizer has stepped."""

    whole: StateBytes
    held: StateBytes
    """Bytes of state on this rank."""
    places: dict[str, StateBytes]
    """This rank's bytes by location (device, host or disk), in the current Trainer call."""
    disk: int
    replicated: dict[str, int]
    """Bytes of state of each non-elementwise optimizer, which stays replicated while other state is sharded."""

    @classmethod
    def of(
        cls, settings: Settings, dims: ParallelDims, view: ShardView, here: Sequence[nn.Parameter], training: bool
    ) -> "Footprint":
        """Computes the footprint. `here` lists the parameters of this rank's pipeline stage."""
        sizes = {param: shape_of(param).numel() for param in view.module.parameters()}
        slots: dict[Any, int] = {}
        replicated: dict[str, int] = {}
        for optimizer in view.optimizers if training else ():
            own = elementwise.slots(optimizer)
            name = type(optimizer).__name__
            if view.is_elementwise(optimizer) or not settings.shards_state:
                slots |= own
            else:
                size = sum(4 * count * sizes.get(param, 0) for param, count in own.items() if param.requires_grad)
                replicated[name] = replicated.get(name, 0) + size
        unsharded = StateBytes(0, 0, sum(replicated.values()))
        whole = state_bytes(sizes, slots) + unsharded
        model_shards = {param: spec.local_shape.numel() for param in here if (spec := model_spec_of(param))}
        others = {param: shape_of(param).numel() for param in here if param not in model_shards}
        held = state_bytes(model_shards, slots).on_a_rank(settings.stage, dims.size(*SAME_SHARD))
        held += state_bytes(others, slots).on_a_rank(settings.stage, dims.size(*SAME_STAGE)) + unsharded
        offload = settings.offload
        places = (held if training else StateBytes(held.weights, 0, 0)).by_place(offload.optimizer, offload.parameters)
        # In memory, fp32 weights serve as their own master weights. With NVMe offload, the masters are a copy.
        is_fp32 = all(param.dtype == torch.float32 for param in here if param.requires_grad)
        has_copy = training and offload.optimizer == "nvme" and is_fp32
        return cls(whole, held, places, places["disk"].total + held.gradients * has_copy, replicated)

    def growth(self, module: nn.Module, device: torch.device) -> int:
        """Returns the bytes that this rank has yet to allocate on `device`."""
        held = self.places["device"].total + self.places["host"].total * (device.type == "cpu")
        return held - sum(local(owners.stored(param)).nbytes for param in module.parameters())

    def describe(self, is_offloaded: bool) -> Iterator[str]:
        parts = ", ".join(f"{kind} {format_bytes(size)}" for kind, size in dataclasses.asdict(self.held).items())
        yield f"{format_bytes(self.held.total)} of state a rank ({parts})"
        if is_offloaded:
            places = (f"{format_bytes(size.total)} on the {place}" for place, size in self.places.items() if size.total)
            yield f"of that, {', '.join(places)}"
        for name, size in self.replicated.items():
            yield (
                f"{name} steps whole tensors, so each rank has all of its state, about {format_bytes(size)}, and "
                "gathers its gradients and weights. If it works element by element, set "
                "optimizer_sharding='elementwise'."
            )


def gathering_bytes(settings: Settings, state: StateBytes) -> int:
    """Returns the bytes needed to all-gather the gradients. A hook that sees them sees the full weights too."""
    return state.gradients + state.weights * settings.shards_weights


def weight_bytes(params: Iterable[nn.Parameter]) -> int:
    return sum(shape_of(param).numel() * param.element_size() for param in params)


def state_bytes(sizes: Mapping[Any, int], slots: Mapping[Any, int]) -> StateBytes:
    """Returns the state size, given each parameter's element count (`sizes`) and optimizer state tensors (`slots`)."""
    trained = [param for param in sizes if param.requires_grad]
    return StateBytes(
        weights=sum(size * param.element_size() for param, size in sizes.items()),
        gradients=sum(sizes[param] * param.element_size() for param in trained),
        optimizer=sum(sizes[p] * master_dtype(p.dtype).itemsize * (slots.get(p, 0) + has_master(p)) for p in trained),
    )
