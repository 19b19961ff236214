"""Tells DeepSpeed that ZeRO partitions along the data-parallel axes only, and not along the tensor-parallel one."""

from torch.distributed import ProcessGroup

from dszero.distributed.dims import DATA_PARALLEL, ParallelDims


class ModelParallelUnit:
    """The Megatron-style `mpu` object that `deepspeed.initialize` takes."""

    def __init__(self, dims: ParallelDims) -> None:
        self._data_parallel = dims.group(*DATA_PARALLEL)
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
    return ModelParallelUnit(dims) if dims.tp > 1 else None
