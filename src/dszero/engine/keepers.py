"""The ways in which a weight can be missing from a rank: partitioned by ZeRO-3, divided, or on another stage."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol

from torch import Tensor, nn

from dszero.engine import divided, partition, staged
from dszero.engine.cut import Cut, cut_of
from dszero.engine.sharded_tensor import ShardedTensor


class Keeper(Protocol):
    def slices(self, param: Any) -> ShardedTensor:
        """The weight's own storage."""

    def homes(self, param: Any) -> list[Tensor]:
        """Every tensor that a new value of the weight must reach."""

    def is_held(self, param: Any) -> bool: ...

    def hold(self, param: Any, holder: Hashable) -> None:
        """Make the weight whole until `release`. Every rank must call this."""

    def release(self, param: Any, holder: Hashable) -> None: ...


def keeper_of(param: Tensor) -> Keeper | None:
    if divided.is_divided(param):
        return divided
    if partition.is_partitioned(param):
        return partition
    return staged if staged.is_staged(param) else None


def is_gathered(param: Tensor) -> bool:
    keeper = keeper_of(param)
    return keeper is not None and keeper.is_held(param)


def stored(param: Tensor) -> Tensor:
    """What this rank has in memory of the weight."""
    return partition.slices(param) if partition.is_partitioned(param) and not partition.is_held(param) else param.data


def follow_storage(module: nn.Module) -> None:
    """After an engine has moved the slices, whose old memory `ds_slices` would keep alive."""
    for param in module.parameters():
        if "ds_slices" in vars(param) and (keeper := keeper_of(param)):
            keeper.slices(param)


def divide(
    module: nn.Module, cuts: Mapping[Tensor, Cut], may_stay_partitioned: bool, agree: Callable[[Tensor], None]
) -> None:
    """Leave each rank its pieces, one weight at a time. `agree` makes a whole one the same on all ranks."""
    for param in module.parameters():
        cut, is_partitioned = cuts.get(param), partition.is_partitioned(param)
        if cut_of(param) != cut or staged.is_staged(param) or (is_partitioned and not may_stay_partitioned):
            make_whole(nn.ParameterList([param]))
            if cut is not None:
                agree(param)
                divided.place(param, cut)
    divided.protect(module)


def make_whole(module: nn.Module) -> None:
    """Turn the module's parameters into ordinary ones on the host, one at a time. Every rank must call this."""
    divided.make_whole(module)
    partition.make_whole(module)
    staged.make_whole(module)
