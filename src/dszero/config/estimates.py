"""Estimates the memory and communication volume of each training setup, following what the engine allocates."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dszero.config.balance import Sizes, largest_load
from dszero.config.memory import StateBytes
from dszero.config.pipeline import micro_batch_count, stage_bounds
from dszero.config.resolve import PERSISTENCE_THRESHOLD, bucket_size
from dszero_configs.schema import ParallelConfig, PipelineConfig

USABLE = 0.9
"""Fraction of device memory that tensors may use. The rest is for the CUDA context and fragmentation."""
_FOR_UNKNOWN_ACTIVATIONS = 0.5
_PIPELINES = (2, 4, 8)
_IN_FLIGHT = 8


@dataclass(frozen=True)
class Activations:
    """Peak activation memory, in bytes, of one batch's forward and backward."""

    alone: int
    with_gradients: int
    """Peak of the activations plus the gradients computed so far."""
    crossing: int = 0
    """Size of the largest block output, which is what crosses a stage boundary."""
    of_backward: int = 0
    """Part of `alone` that is allocated only during the backward."""


@dataclass(frozen=True, kw_only=True)
class Profile:
    """The memory that a model needs on a single device of unlimited size."""

    state: StateBytes
    parameters: int
    largest: int
    """Number of elements in the largest parameter."""
    small: int = 0
    """Total elements of the small parameters that stage 3 keeps gathered (its persistent parameters)."""
    buffers: int = 0
    activations: dict[bool, Activations] = field(default_factory=dict)
    """Activation memory, where known, keyed by whether activation checkpointing is on."""
    has_blocks: bool = False
    layers: tuple[int, ...] = ()
    """Number of parameters in each layer, if the model's pipeline layers can be found."""
    rows: int = 1
    accumulation: int = 1
    is_replicated: bool = False
    """Whether an optimizer needs all of its state, weights and gradients on each rank."""
    owned: Sizes = ()
    """The parameters that one rank steps whole, with the bytes of their optimizer state."""
    owned_in_buckets: bool = True
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    """Tensor-, expert- and sequence-parallel sizes. The fields above then describe one rank's share of the model."""
    exchanges: int = 0
    """Number of tensor- or sequence-parallel transfers per batch, each the size of a block's output."""

    experts: StateBytes = field(default_factory=lambda: StateBytes(0, 0, 0))
    """Part of `state` that belongs to this rank's experts, which ZeRO shards over fewer ranks."""
    routed: int = 0
    """Bytes per batch that token dispatch sends to the experts and back, in the forward and the backward."""
    can_be_gathered: bool = True
    elsewhere: int = 0
    """Number of parameter elements in the shards of other tensor- or expert-parallel ranks."""

    @property
    def is_per_element(self) -> bool:
        return not (self.is_replicated or self.owned)

    @property
    def neighbours(self) -> int:
        """Product of the tensor-, expert- and sequence-parallel sizes. The device count must be a multiple of it."""
        return self.parallel.tensor * self.parallel.expert * self.parallel.sequence


@dataclass(frozen=True, kw_only=True)
class Machine:
    """Memory available per rank, in bytes. `host` is None if unknown, and is then assumed to be enough."""

    devices: int
    device: int
    host: int | None = None
    disk: int = 0
    is_host_the_device: bool = False


@dataclass(frozen=True)
class Choice:
    stage: int
    activation_checkpointing: bool = False
    optimizer: str = "none"
    parameters: str = "none"
    stages: int = 1

    @property
    def swaps(self) -> bool:
        return "nvme" in (self.optimizer, self.parameters)

    def arguments(self) -> dict[str, Any]:
        """Returns the non-default arguments for `DSZeroStrategy`. Add `offload.nvme_path` if `swaps` is true."""
        offload = {name: getattr(self, name) for name in ("optimizer", "parameters") if getattr(self, name) != "none"}
        others = {
            "activation_checkpointing": self.activation_checkpointing,
            "offload": offload,
            "pipeline": {"stages": self.stages} if self.stages > 1 else {},
        }
        return {"stage": self.stage, **{name: value for name, value in others.items() if value}}

    def overrides(self) -> list[str]:
        flat = {
            f"{name}.{key}".rstrip("."): value
            for name, section in self.arguments().items()
            for key, value in (section if isinstance(section, dict) else {"": section}).items()
        }
        return [f"strategy.{path}={str(value).lower()}" for path, value in flat.items()]


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """Estimated bytes for one choice, on the rank that needs the most."""

    choice: Choice
    weights: int
    gradients: int
    optimizer: int
    activations: int
    buffers: int
    device: int
    """Peak device memory. It is below the sum of the fields above, since activations are freed as gradients appear."""
    host: int
    disk: int
    communicated: int
    fits: bool


def choices(profile: Profile, devices: int) -> Iterator[Choice]:
    """Yields the candidate settings, from the fastest to the one that needs the least memory."""
    return (choice for choice in _all_choices(profile, devices) if choice.stage < 3 or profile.can_be_gathered)


def _all_choices(profile: Profile, devices: int) -> Iterator[Choice]:
    lean = profile.has_blocks
    for checkpointing in dict.fromkeys([False, lean]):
        yield from (Choice(stage, checkpointing) for stage in ([0] if profile.is_replicated else range(4)))
    if not profile.is_replicated:
        yield from (Choice(1, lean, stages=n) for n in _PIPELINES if devices % n == 0 and n <= len(profile.layers))
        yield Choice(2, lean, "cpu")
        yield from (
            Choice(3, lean, *places) for places in (("cpu",), ("cpu", "cpu"), ("nvme", "cpu"), ("nvme", "nvme"))
        )


def estimate(profile: Profile, choice: Choice, machine: Machine) -> Estimate:
    dp_ranks = max(machine.devices // choice.stages // profile.parallel.tensor, 1)
    state = profile.state
    activations = profile.activations.get(choice.activation_checkpointing, Activations(0, 0))
    if choice.stages > 1:
        state, activations = _of_the_largest_stage(profile, activations, choice.stages)
    groups = [(state - profile.experts, dp_ranks), (profile.experts, max(dp_ranks // profile.parallel.expert, 1))]
    held, sharded = (_on_a_rank(groups, stage) for stage in (choice.stage, 2))
    surplus, stepped = (
        _of_the_fullest_owner(profile, choice.stage, dp_ranks * choice.stages) if choice.stage else (0, 0)
    )
    held += StateBytes(0, 0, surplus)
    places = held.by_place(choice.optimizer, choice.parameters)
    here = places["device"]
    buffers = _buffers(profile, choice, state, machine)
    # Until `zero_grad`, a step's reduced gradients stay in memory along with the next forward's activations.
    is_offloaded = choice.optimizer in ("cpu", "nvme")
    reduced = 0 if is_offloaded else (sharded if choice.stage else state).gradients
    peaks = [activations.alone - activations.of_backward + reduced, activations.alone + reduced * (choice.stage == 3)]
    if choice.stage == 2:
        peaks.append(min(activations.with_gradients, activations.alone + reduced))
    if choice.stage < 2:
        peaks += [activations.with_gradients, state.gradients + reduced * choice.stage]
    if profile.accumulation > 1 and choice.stage < 3:
        peaks.append(activations.alone + (state.gradients if choice.stage < 2 else 2 * reduced))
    if choice.stage == 0 and _element_size(profile) < 4:  # The step takes fp32 copies of all gradients at once.
        peaks.append(3 * state.gradients)
    peaks.append(reduced + stepped * (not is_offloaded))
    device = here.weights + here.optimizer + max(peaks) + buffers

    host = places["host"].total + stepped * is_offloaded
    disk = places["disk"].total
    if choice.optimizer == "cpu" and _element_size(profile) == 4:  # On-device fp32 training has no separate masters.
        host += held.gradients
    if choice.optimizer == "nvme" and _element_size(profile) == 4:
        disk += held.gradients
    if is_offloaded and choice.stage < 3:  # The host keeps fp32 gradients and a staging copy of the new weights.
        host += held.gradients * 4 // _element_size(profile)
    within_layers = (profile.exchanges * activations.crossing + profile.routed) * profile.accumulation
    communicated = within_layers * (profile.neighbours - 1) // profile.neighbours
    communicated += 2 * activations.crossing * (choice.stages > 1)
    room = machine.device * (USABLE if profile.activations else _FOR_UNKNOWN_ACTIVATIONS)
    fits = device + host * machine.is_host_the_device <= room and disk <= machine.disk
    return Estimate(
        choice=choice,
        **vars(held),
        activations=activations.alone,
        buffers=buffers,
        device=device,
        host=host,
        disk=disk,
        communicated=communicated + sum(_traffic(profile, choice, *group) for group in groups),
        fits=fits and (machine.host is None or host <= USABLE * machine.host),
    )


def _on_a_rank(groups: list[tuple[StateBytes, int]], stage: int) -> StateBytes:
    return sum((state.on_a_rank(stage, ranks) for state, ranks in groups), StateBytes(0, 0, 0))


def _of_the_fullest_owner(profile: Profile, stage: int, ranks: int) -> tuple[int, int]:
    """Returns the bytes of state that it has above an even share, and those of the whole tensors in its step."""
    if not profile.owned:
        return 0, 0
    surplus = largest_load(profile.owned, ranks) - sum(size for _, size in profile.owned) // ranks
    elements = tuple((shape, math.prod(shape)) for shape, _ in profile.owned)
    if not profile.owned_in_buckets:  # Weights and gradients, each also in a send and a receive buffer.
        return surplus, 6 * 4 * largest_load(elements, ranks)
    largest = max(size for _, size in elements) * profile.parallel.tensor
    # One bucket's weights and gradients are stepped, while the next arrives and the weights of the last return.
    return surplus, _IN_FLIGHT * 4 * max(largest, bucket_size(profile.parameters, stage) // ranks)


def _element_size(profile: Profile) -> int:
    return round(profile.state.weights / max(profile.parameters, 1))


def _of_the_largest_stage(profile: Profile, whole: Activations, stages: int) -> tuple[StateBytes, Activations]:
    pipeline = PipelineConfig(stages=stages)
    bounds = stage_bounds(pipeline, profile.layers)
    share = max(sum(profile.layers[bounds[n] : bounds[n + 1]]) for n in range(stages)) / profile.parameters
    state = StateBytes(*(int(size * share) for size in vars(profile.state).values()))
    # The first stage has as many micro-batches in flight as there are stages, each over its share of the layers.
    alone = whole.alone // micro_batch_count(pipeline, profile.rows)
    return state, Activations(alone, alone + state.gradients, whole.crossing)


def _buffers(profile: Profile, choice: Choice, state: StateBytes, machine: Machine) -> int:
    """Returns the bytes of the module's buffers, the reduce buckets and, at stage 3, the gathered weights."""
    bucket = bucket_size(profile.parameters + profile.elsewhere, choice.stage)
    elements = (bucket + max(bucket, profile.largest)) * bool(state.gradients)
    if choice.stage == 3:
        copies = 1 if machine.is_host_the_device else 3  # A GPU has a flat gather buffer, a copy and a prefetch.
        elements += profile.small + 2 * bucket + copies * profile.largest * (profile.largest > PERSISTENCE_THRESHOLD)
    return profile.buffers + elements * _element_size(profile)


def _traffic(profile: Profile, choice: Choice, state: StateBytes, dp_ranks: int) -> int:
    """Returns the bytes a rank sends per step with ring collectives. Stages 1 and 2 all-reduce their buckets."""
    gradients = state.gradients
    backwards = profile.accumulation
    whole = [2 * gradients, 3 * gradients, (2 * backwards + 1) * gradients, backwards * (gradients + 2 * state.weights)]
    return whole[choice.stage] * (dp_ranks - 1) // dp_ranks
