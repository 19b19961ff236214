"""Pipeline arithmetic: stage boundaries, micro-batch boundaries and the bubble."""

import functools
import itertools
from collections.abc import Callable, Sequence

from dszero.errors import ConfigError
from dszero_configs.schema import PipelineConfig

MICRO_BATCHES_PER_STAGE = 4


def chunks_per_stage(pipeline: PipelineConfig) -> int:
    return (pipeline.chunks or 2) if pipeline.schedule == "interleaved" else 1


def stage_bounds(pipeline: PipelineConfig, sizes: Sequence[int]) -> list[int]:
    """Returns each chunk's first layer index, then the layer count. `sizes` holds each layer's parameter count."""
    chunks = chunks_per_stage(pipeline)
    stages = pipeline.stages * chunks
    count = len(sizes)
    if stages > count:
        raise ConfigError(
            f"pipeline.stages={pipeline.stages}{f' x {chunks} chunks' * (chunks > 1)} is more than the module's "
            f"{count} layers. Use fewer stages, or list more layers in pipeline_layers()."
        )
    if pipeline.partition == "uniform":
        return even_bounds(count, stages)
    if pipeline.partition == "parameters":
        return list(_balanced_bounds(tuple(sizes), stages))
    if pipeline.partition[-1] >= count:
        raise ConfigError(
            f"pipeline.partition={pipeline.partition}: the last layer is number {count - 1}. Split earlier."
        )
    return [0, *pipeline.partition, count]


def even_bounds(count: int, parts: int) -> list[int]:
    return [-(-count * part // parts) for part in range(parts + 1)]


@functools.lru_cache(maxsize=128)  # The planner asks for each mesh.
def _balanced_bounds(sizes: tuple[int, ...], stages: int) -> list[int]:
    """Returns the boundaries that minimize the largest stage, with the other stages as even as that allows."""
    before = [0, *itertools.accumulate(sizes)]

    def best(cost_of: Callable[[int, int], int], limit: float) -> tuple[int, list[int]]:
        ending_at = {0: (0, [0])}
        for _ in range(stages):
            options: dict[int, list[tuple[int, list[int]]]] = {}
            for start, (cost, bounds) in ending_at.items():
                for end in range(start + 1, len(before)):
                    if (size := before[end] - before[start]) > limit:
                        break
                    options.setdefault(end, []).append((cost_of(cost, size), [*bounds, end]))
            ending_at = {end: min(each) for end, each in options.items()}
        return ending_at[len(sizes)]

    largest, _ = best(max, before[-1] / stages + max(sizes) + 1)  # Filling each up to the mean stays within it.
    return best(lambda cost, size: cost + size**2, largest)[1]


def micro_batch_count(pipeline: PipelineConfig, rows: int | None) -> int:
    wanted = pipeline.micro_batches or MICRO_BATCHES_PER_STAGE * pipeline.stages
    count = min(wanted, rows or wanted)
    while chunks_per_stage(pipeline) > 1 and count % max(count // pipeline.stages, 1):  # torch needs equal rounds.
        count -= 1
    return count


def bubble(pipeline: PipelineConfig, micro_batches: int) -> float:
    """Returns the fraction of a step that a stage spends idle, if all chunks are equally fast."""
    stages = pipeline.stages
    chunks = chunks_per_stage(pipeline)
    # With fewer micro-batches than stages, a stage also waits for the first one to come round again.
    return 1 - chunks * micro_batches / ((chunks - 1) * max(micro_batches, stages) + micro_batches + stages - 1)


@functools.lru_cache(maxsize=4096)
def _in_flight(stages: int, chunks: int, micro_batches: int, stage: int) -> frozenset[tuple[int, tuple[int, ...]]]:
    in_a_round = micro_batches // max(micro_batches // stages, 1)
    later = stages - 1 - stage
    warm_up = later if chunks == 1 else (chunks - 1) * in_a_round + 2 * later
    alive = [0] * chunks
    states = set()
    for forward in range(warm_up + chunks * min(in_a_round, micro_batches)):  # From then on it repeats.
        if forward < chunks * micro_batches:
            alive[forward // in_a_round % chunks] += 1
        if (backward := forward - warm_up) >= 0:
            states.add((chunk := chunks - 1 - backward // in_a_round % chunks, tuple(alive)))
            alive[chunk] -= 1
    return frozenset(states)


def in_flight(pipeline: PipelineConfig, micro_batches: int, stage: int) -> frozenset[tuple[int, tuple[int, ...]]]:
    """Returns the chunk of each of a stage's backwards, with how many micro-batches each chunk then has saved."""
    return _in_flight(pipeline.stages, chunks_per_stage(pipeline), micro_batches, stage)
