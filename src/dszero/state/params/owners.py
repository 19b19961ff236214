"""The ways in which a weight can be missing from a rank: partitioned by ZeRO-3, divided, or on another stage."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol

from torch import Tensor, nn

from dszero.state.params import model_parallel, pipeline_stage, zero3
from dszero.state.sharded_tensor import ShardedTensor
from dszero.state.spec import Cut, cut_of


class Owner(Protocol):
    def slices(self, param: Any) -> ShardedTensor:
        """The weight's own storage."""

    def storages(self, param: Any) -> list[Tensor]:
        """Every tensor that a new value of the weight must reach."""

    def is_gathered(self, param: Any) -> bool: ...

    def all_gather(self, param: Any, holder: Hashable) -> None:
        """Make the weight whole until `release`. Every rank must call this."""

    def release(self, param: Any, holder: Hashable) -> None: ...


def owner_of(param: Tensor) -> Owner | None:
    if model_parallel.is_sharded(param):
        return model_parallel
    if zero3.is_partitioned(param):
        return zero3
    return pipeline_stage if pipeline_stage.is_placed(param) else None


def is_gathered(param: Tensor) -> bool:
    owner = owner_of(param)
    return owner is not None and owner.is_gathered(param)


def stored(param: Tensor) -> Tensor:
    """What this rank has in memory of the weight."""
    return zero3.slices(param) if zero3.is_partitioned(param) and not zero3.is_gathered(param) else param.data


def follow_storage(module: nn.Module) -> None:
    """After an engine has moved the slices, whose old memory `ds_slices` would keep alive."""
    for param in module.parameters():
        if "ds_slices" in vars(param) and (owner := owner_of(param)):
            owner.slices(param)


def divide(
    module: nn.Module, cuts: Mapping[Tensor, Cut], may_stay_partitioned: bool, agree: Callable[[Tensor], None]
) -> None:
    """Leave each rank its pieces, one weight at a time. `agree` makes a whole one the same on all ranks."""
    for param in module.parameters():
        cut, is_partitioned = cuts.get(param), zero3.is_partitioned(param)
        if cut_of(param) != cut or pipeline_stage.is_placed(param) or (is_partitioned and not may_stay_partitioned):
            unshard(nn.ParameterList([param]))
            if cut is not None:
                agree(param)
                model_parallel.place(param, cut)
    model_parallel.protect(module)


def unshard(module: nn.Module) -> None:
    """Turn the module's parameters into ordinary ones on the host, one at a time. Every rank must call this."""
    model_parallel.unshard(module)
    zero3.unshard(module)
    pipeline_stage.unshard(module)
