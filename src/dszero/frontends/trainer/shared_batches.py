"""Checks and metric syncing for runs in which several ranks share a batch (tensor, sequence, pipeline parallelism)."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torchmetrics.metric
from torch import Tensor

from dszero.distributed.dims import DATA_PARALLEL, ParallelDims
from dszero.namespaces import LightningModule, pl
from dszero.utils.patching import replaced

_takes = pl.utilities.signature_utils.is_param_in_hook_signature


def step_problems(module: LightningModule) -> Iterator[str]:
    for name in ("training_step", "validation_step", "test_step", "predict_step"):
        if _takes(getattr(module, name), "dataloader_iter", explicit=True):
            yield f"{name} takes dataloader_iter, but several ranks must share each batch. Take the batch instead."


def sampler_problems(loaders: list[Any], dims: ParallelDims) -> Iterator[str]:
    for loader in loaders:
        batch_sampler = getattr(loader, "batch_sampler", None)
        for sampler in (getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)):
            position = getattr(sampler, "num_replicas", None), getattr(sampler, "rank", None)
            if None not in position and position != (dims.dp, dims.dp_rank):
                yield (
                    f"The loader's {type(sampler).__name__} must split the data over {dims.dp} "
                    f"data-parallel rank{'s' * (dims.dp > 1)}, since other ranks share each batch. Leave the sampler "
                    "to Lightning, or build it with **trainer.distributed_sampler_kwargs."
                )


@contextmanager
def syncing_metrics(dims: ParallelDims) -> Iterator[None]:
    """Syncs metrics over the data-parallel group only. Ranks that share a batch would otherwise be counted twice."""
    gather = torchmetrics.metric.gather_all_tensors

    def over_data_parallel_ranks(tensor: Tensor, group: Any = None) -> list[Tensor]:
        return gather(tensor, group or dims.group(*DATA_PARALLEL))

    with replaced(torchmetrics.metric, "gather_all_tensors", over_data_parallel_ranks):
        yield
