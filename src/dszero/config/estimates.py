"""How much memory and traffic each way of training a model takes. The terms follow what the engine allocates."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dszero.config.memory import StateBytes
from dszero.config.pipeline import micro_batch_count, stage_bounds
from dszero.config.resolve import PERSISTENCE_THRESHOLD, bucket_size
from dszero_configs.schema import ParallelConfig, PipelineConfig

USABLE = 0.9
"""The share of a device that tensors may take. The rest is for the CUDA context and fragmentation."""
_FOR_UNKNOWN_ACTIVATIONS = 0.5
_PIPELINES = (2, 4, 8)


@dataclass(frozen=True)
class Activations:
    """The peak bytes of one batch's forward and backward."""

    alone: int
    with_gradients: int
    """At the moment when they and the gradients so far are most."""
    crossing: int = 0
    """What a block returns."""
    of_backward: int = 0
    """How much of `alone` comes only with the backward."""


@dataclass(frozen=True, kw_only=True)
class Profile:
    """What a model needs on one device that has room for everything."""

    state: StateBytes
    parameters: int
    largest: int
    """The elements of the largest parameter."""
    small: int = 0
    """The elements of the parameters that stage 3 keeps whole."""
    buffers: int = 0
    activations: dict[bool, Activations] = field(default_factory=dict)
    """Without and with checkpointing, where known."""
    has_blocks: bool = False
    layers: tuple[int, ...] = ()
    """The parameters of each layer, if a pipeline can find them."""
    rows: int = 1
    accumulation: int = 1
    is_per_element: bool = True
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    """All of the above is then one rank's share of a replica."""
    exchanges: int = 0
    """How many times that makes a batch send as much as a block returns."""

    experts: StateBytes = field(default_factory=lambda: StateBytes(0, 0, 0))
    """The part of `state` that is a rank's own experts, which fewer ranks shard."""
    routed: int = 0
    """The bytes that a batch takes to its experts and back, in the forward and the backward."""
    can_be_gathered: bool = True
    elsewhere: int = 0
    """The elements of other ranks' pieces."""

    @property
    def neighbours(self) -> int:
        """How many ranks work together. The devices must be a multiple of it."""
        return self.parallel.tensor * self.parallel.expert * self.parallel.sequence


@dataclass(frozen=True, kw_only=True)
class Machine:
    """The bytes that one rank has. `host` is None where it is not known, and then taken to suffice."""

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
        """For `DSZeroStrategy`. What is left out is as by default, so add `offload.nvme_path` if it `swaps`."""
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
    """Bytes, for the rank with the most."""

    choice: Choice
    weights: int
    gradients: int
    optimizer: int
    activations: int
    buffers: int
    device: int
    """At its peak. That is less than the sum of the above, since activations go as gradients come."""
    host: int
    disk: int
    communicated: int
    fits: bool


def choices(profile: Profile, devices: int) -> Iterator[Choice]:
    """From the fastest to the leanest."""
    return (choice for choice in _all_choices(profile, devices) if choice.stage < 3 or profile.can_be_gathered)


def _all_choices(profile: Profile, devices: int) -> Iterator[Choice]:
    lean = profile.has_blocks
    for checkpointing in dict.fromkeys([False, lean]):
        yield from (Choice(stage, checkpointing) for stage in (range(4) if profile.is_per_element else [0]))
    if profile.is_per_element:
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
    places = held.by_place(choice.optimizer, choice.parameters)
    here = places["device"]
    buffers = _buffers(profile, choice, state, machine)
    # Until `zero_grad`, a step's reduced gradients lie beside the next forward's activations.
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
    device = here.weights + here.optimizer + max(peaks) + buffers

    host = places["host"].total
    disk = places["disk"].total
    if choice.optimizer == "cpu" and _element_size(profile) == 4:  # The masters, which on a device are the weights.
        host += held.gradients
    if choice.optimizer == "nvme" and _element_size(profile) == 4:
        disk += held.gradients
    if is_offloaded and choice.stage < 3:  # Its gradients are fp32, and it stages the new weights.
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


def _element_size(profile: Profile) -> int:
    return round(profile.state.weights / max(profile.parameters, 1))


def _of_the_largest_stage(profile: Profile, whole: Activations, stages: int) -> tuple[StateBytes, Activations]:
    pipeline = PipelineConfig(stages=stages)
    bounds = stage_bounds(pipeline, profile.layers)
    share = max(sum(profile.layers[bounds[n] : bounds[n + 1]]) for n in range(stages)) / profile.parameters
    state = StateBytes(*(int(size * share) for size in vars(profile.state).values()))
    # The first stage has as many micro-batches under way as there are stages, each with its share of the layers.
    alone = whole.alone // micro_batch_count(pipeline, profile.rows)
    return state, Activations(alone, alone + state.gradients, whole.crossing)


def _buffers(profile: Profile, choice: Choice, state: StateBytes, machine: Machine) -> int:
    """The module's own, the buckets of a reduction, and at stage 3 the weights that are whole for the moment."""
    bucket = bucket_size(profile.parameters + profile.elsewhere)
    elements = (bucket + max(bucket, profile.largest)) * bool(state.gradients)
    if choice.stage == 3:
        copies = 1 if machine.is_host_the_device else 3  # A device gathers flat, copies, and prefetches the next.
        elements += profile.small + 2 * bucket + copies * profile.largest * (profile.largest > PERSISTENCE_THRESHOLD)
    return profile.buffers + elements * _element_size(profile)


def _traffic(profile: Profile, choice: Choice, state: StateBytes, dp_ranks: int) -> int:
    """What a rank sends in a step, if collectives run in a ring. Stages 1 and 2 all-reduce their buckets."""
    gradients = state.gradients
    backwards = profile.accumulation
    whole = [2 * gradients, 3 * gradients, (2 * backwards + 1) * gradients, backwards * (gradients + 2 * state.weights)]
    return whole[choice.stage] * (dp_ranks - 1) // dp_ranks
