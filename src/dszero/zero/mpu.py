"""Tells DeepSpeed among which ranks ZeRO partitions, where those are not all."""

from typing import Any

from torch.distributed import ProcessGroup

from dszero.distributed.dims import ZERO, ParallelDims


class ModelParallelUnit:
    """The Megatron-style `mpu` object that `deepspeed.initialize` takes."""

    def __init__(self, dims: ParallelDims) -> None:
        self._data_parallel = dims.group(*ZERO)
        self._tensor_parallel = dims.group("tp")

    def get_data_parallel_group(self) -> ProcessGroup:
        return self._data_parallel

    def get_data_parallel_world_size(self) -> int:
        return self._data_parallel.size()

    def get_data_parallel_rank(self) -> int:
        return self._data_parallel.rank()

    def get_model_parallel_group(self) -> ProcessGroup:
        return self._tensor_parallel

    def get_model_parallel_world_size(self) -> int:
        return self._tensor_parallel.size()

    def get_model_parallel_rank(self) -> int:
        return self._tensor_parallel.rank()


def mpu_for(dims: ParallelDims) -> ModelParallelUnit | None:
    """A pipeline needs none, since its `topology` says the same."""
    return ModelParallelUnit(dims) if dims.pp == 1 and dims.size(*ZERO) < dims.world_size else None


def topology(dims: ParallelDims) -> Any:
    from deepspeed.runtime.pipe.topology import ProcessTopology

    sizes = {"pipe": dims.pp, "replica": dims.dp_replicate, "data": dims.size(*ZERO), "model": dims.tp}
    return ProcessTopology(list(sizes), list(sizes.values()))
