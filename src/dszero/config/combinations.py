"""Settings that are valid by themselves, and do not go together."""

from collections.abc import Iterator
from typing import Any

from dszero.config.document import Document
from dszero.config.keys import ZERO3_ALIASES
from dszero_configs.schema import CompileConfig, OffloadConfig, ParallelConfig, PipelineConfig

_IGNORED_BY_DEEPCOMPILE = (
    "communication_data_type",
    *(
        f"zero_optimization.{name}"
        for name in (
            *("contiguous_gradients", "reduce_scatter", "overlap_comm", "use_multi_rank_bucket_allreduce"),
            *("memory_efficient_linear", "leaf_module"),
            *(name for pair in ZERO3_ALIASES.items() if "16bit" not in pair[0] for name in pair),
        )
    ),
)


def combination_problems(
    stage: Any, document: Document, pipeline: PipelineConfig, compile: CompileConfig, offload: OffloadConfig
) -> Iterator[str]:
    yield from _pipeline_problems(pipeline, stage, document)
    yield from _compile_problems(compile, stage, document)
    yield from _offload_problems(offload, stage, document, compile)
    if pipeline.stages > 1 and {offload.optimizer, offload.parameters} & {"cpu", "nvme"}:
        yield f"pipeline.stages={pipeline.stages} does not work with offload. Remove one of the two."
    if pipeline.stages > 1 and compile.method != "none":
        yield (
            f"compile.method={compile.method!r} does not work with pipeline.stages={pipeline.stages}, which watches "
            "each layer as it runs. Remove one of the two."
        )


def parallel_problems(
    parallel: ParallelConfig, stage: Any, document: Document, pipeline: PipelineConfig, compile: CompileConfig
) -> Iterator[str]:
    ours = [f"parallel.{name}={size}" for name, size in vars(parallel).items() if size > 1]
    others = [f"pipeline.stages={pipeline.stages}"] * (pipeline.stages > 1)
    others += [f"compile.method={compile.method!r}"] * (compile.method != "none")
    for other in (*ours[1:], *others) if ours else ():
        yield f"{ours[0]} does not work with {other}. Remove one of the two."
    for path in ("zero_optimization.contiguous_gradients", "zero_optimization.reduce_scatter"):
        if parallel.expert > 1 and stage in (1, 2) and document.get(path) is False:
            yield f"{document.where(path)}: stage {stage} needs it to tell experts from other weights. Remove it."


def _idle(section: Any, prefix: str, keys: tuple[str, ...], cause: str, fix: str) -> Iterator[str]:
    for key in keys:
        if getattr(section, key) != getattr(type(section)(), key):
            yield f"{prefix}.{key} has no effect with {cause}. {fix}, or remove it."


def _pipeline_problems(pipeline: PipelineConfig, stage: Any, document: Document) -> Iterator[str]:
    stages = f"pipeline.stages={pipeline.stages}"
    if pipeline.stages == 1:
        yield from _idle(pipeline, "pipeline", ("micro_batches", "partition"), stages, "Set more stages")
        return
    if stage in (2, 3):
        yield f"{stages} needs stage 0 or 1, but stage={stage}. Set stage=1, or remove the pipeline."
    if isinstance(pipeline.partition, list) and len(pipeline.partition) != pipeline.stages - 1:
        yield f"pipeline.partition={pipeline.partition} does not fit {stages}. List one cut fewer than the stages."
    if document.get("zero_optimization.overlap_comm") is True:
        yield f"{document.where('zero_optimization.overlap_comm')}: a pipeline would ignore it. Remove it."


def _compile_problems(compile: CompileConfig, stage: Any, document: Document) -> Iterator[str]:
    method = f"compile.method={compile.method!r}"
    if compile.method == "none":
        yield from _idle(compile, "compile", ("backend",), method, "Choose a method")
    if compile.method != "deepcompile":
        yield from _idle(compile, "compile", ("passes",), method, "Use 'deepcompile'")
        return
    if stage == 0:
        yield f"{method} rewrites the communication of stages 1 to 3. Set stage=1, or compile.method='torch'."
    for path in _IGNORED_BY_DEEPCOMPILE:
        if document.get(path) not in (None, "auto"):
            yield f"{document.where(path)}: {method} communicates in its own way, and would ignore it. Remove it."


def _offload_problems(offload: OffloadConfig, stage: Any, document: Document, compile: CompileConfig) -> Iterator[str]:
    optimizer = f"offload.optimizer={offload.optimizer!r}"
    for name, place in (("optimizer", offload.optimizer), ("parameters", offload.parameters)):
        setting, least = f"offload.{name}={place!r}", 1 if (name, place) == ("optimizer", "cpu") else 3
        if place not in ("cpu", "nvme"):
            continue
        if stage in range(least):
            yield f"{setting} needs stage {'1, 2 or ' * (least == 1)}3, but stage={stage}. Set stage={max(least, 2)}."
        if place == "nvme" and not offload.nvme_path:
            yield f"{setting} needs a folder. Set offload.nvme_path."
        if compile.method == "deepcompile":
            yield f"{setting} does not work with DeepCompile. Use 'adaptive' offload, or compile.method='torch'."
    if "nvme" not in (offload.optimizer, offload.parameters) and stage != "auto":
        yield from _idle(offload, "offload", ("nvme_path",), "nothing offloaded to 'nvme'", "Offload there")
        if document.get("aio"):
            yield f"{document.where('aio')}: nothing is offloaded to 'nvme'. Remove it."
    if offload.optimizer != "adaptive":
        yield from _idle(offload, "offload", ("budget",), optimizer, "Use 'adaptive'")
    elif compile.method != "deepcompile":
        yield f"{optimizer} follows the compiled backward. Set compile.method='deepcompile'."
