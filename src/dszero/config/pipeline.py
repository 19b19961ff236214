"""Pipeline arithmetic: stage boundaries, micro-batch boundaries and the bubble."""

import itertools
from collections.abc import Callable, Sequence

from dszero.errors import ConfigError
from dszero_configs.schema import PipelineConfig

_MICRO_BATCHES_PER_STAGE = 4


def stage_bounds(pipeline: PipelineConfig, sizes: Sequence[int]) -> list[int]:
    """Returns each stage's first layer index, then the layer count. `sizes` holds each layer's parameter count."""
    stages = pipeline.stages
    count = len(sizes)
    if stages > count:
        raise ConfigError(
            f"pipeline.stages={stages} is more than the module's {count} layers. Use fewer stages, or list more "
            "layers in pipeline_layers()."
        )
    if pipeline.partition == "uniform":
        return even_bounds(count, stages)
    if pipeline.partition == "parameters":
        return _balanced_bounds(sizes, stages)
    if pipeline.partition[-1] >= count:
        raise ConfigError(
            f"pipeline.partition={pipeline.partition}: the last layer is number {count - 1}. Split earlier."
        )
    return [0, *pipeline.partition, count]


def even_bounds(count: int, parts: int) -> list[int]:
    return [-(-count * part // parts) for part in range(parts + 1)]


def _balanced_bounds(sizes: Sequence[int], stages: int) -> list[int]:
    """Returns the boundaries that minimize the largest stage, with the other stages as even as that allows."""
    before = [0, *itertools.accumulate(sizes)]

    def best(cost_of: Callable[[int, int], int], limit: float) -> tuple[int, list[int]]:
        ending_at = {0: (0, [0])}
        for _ in range(stages):
            options: dict[int, list[tuple[int, list[int]]]] = {}
            for start, (cost, bounds) in ending_at.items():
                for end in range(start + 1, len(before)):
                    if (size := before[end] - before[start]) <= limit:
                        options.setdefault(end, []).append((cost_of(cost, size), [*bounds, end]))
            ending_at = {end: min(each) for end, each in options.items()}
        return ending_at[len(sizes)]

    largest, _ = best(max, before[-1])
    return best(lambda cost, size: cost + size**2, largest)[1]


def micro_batch_count(pipeline: PipelineConfig, rows: int | None) -> int:
    wanted = pipeline.micro_batches or _MICRO_BATCHES_PER_STAGE * pipeline.stages
    return min(wanted, rows or wanted)


def bubble(stages: int, micro_batches: int) -> float:
    """Returns the fraction of a step that a stage spends idle, if all stages are equally fast."""
    return (stages - 1) / (micro_batches + stages - 1)
