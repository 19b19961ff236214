"""Tells DeepSpeed that ZeRO shards among the replicas only."""

from torch import nn
from torch.distributed import ProcessGroup

from dszero.distributed.dims import DATA_PARALLEL, ParallelDims
from dszero.state.spec import cut_of


class ModelParallelUnit:
    """What `deepspeed.initialize` takes as `mpu`."""

    def __init__(self, dims: ParallelDims) -> None:
        self._replicas, self._pieces = dims.group(*DATA_PARALLEL), dims.group("tp")

    @classmethod
    def of(cls, module: nn.Module) -> "ModelParallelUnit | None":
        return next((cls(cut.dims) for cut in map(cut_of, module.parameters()) if cut and cut.dims.tp > 1), None)

    def get_data_parallel_group(self) -> ProcessGroup:
        return self._replicas

    def get_data_parallel_world_size(self) -> int:
        return self._replicas.size()

    def get_data_parallel_rank(self) -> int:
        return self._replicas.rank()

    def get_model_parallel_group(self) -> ProcessGroup:
        return self._pieces

    def get_model_parallel_world_size(self) -> int:
        return self._pieces.size()

    def get_model_parallel_rank(self) -> int:
        return self._pieces.rank()
