"""Finds a sharded parameter's owner: the Python module that manages its storage, chosen by its placements."""

from collections.abc import Hashable
from typing import Any, Protocol

from torch import Tensor, nn

from dszero.state.params import model_parallel, pipeline_stage, zero3
from dszero.state.params.record import is_on_stages, record_of
from dszero.state.sharded_tensor import ShardedTensor
from dszero.state.unguarded import runs_unguarded


class Owner(Protocol):
    """The interface that the modules `zero3`, `model_parallel` and `pipeline_stage` implement."""

    def sharded_weight(self, param: Any) -> ShardedTensor:
        """Returns the weight as a `ShardedTensor` that aliases this rank's storage."""

    def storages(self, param: Any) -> list[Tensor]:
        """Returns every tensor that a new value of the weight must be written to."""

    def is_gathered(self, param: Any) -> bool: ...

    def all_gather(self, param: Any, holder: Hashable) -> None:
        """Puts the full weight in `param.data` until `release`. Every rank must call this."""

    def release(self, param: Any, holder: Hashable) -> None: ...

    def unshard(self, param: Any) -> None:
        """Turns the parameter into a plain, full parameter on the host. Every rank must call this."""

    def for_state_dict(self, param: Any) -> Tensor | None:
        """Returns the parameter's `state_dict` entry, or None to keep torch's default."""

    def before_load(self, param: Any, value: Tensor) -> Tensor:
        """Returns what `load_state_dict` should copy into the parameter."""

    def after_load(self, param: Any) -> None: ...


def owner_of(param: Tensor) -> Owner | None:
    """Returns the owner of `param`, or None if every rank holds the parameter in full."""
    if model_parallel.is_sharded(param):
        return model_parallel
    if zero3.is_partitioned(param):
        return zero3
    return pipeline_stage if is_on_stages(param) else None


def has_sharded_weights(module: nn.Module) -> bool:
    return any(map(owner_of, module.parameters()))


def is_gathered(param: Tensor) -> bool:
    owner = owner_of(param)
    return owner is not None and owner.is_gathered(param)


def is_complete(module: nn.Module) -> bool:
    """Whether this rank currently has all of the module's weights in full, and so can run it without collectives."""
    return all(map(is_gathered, filter(owner_of, module.parameters())))


@runs_unguarded
def stored(param: Tensor) -> Tensor:
    """Returns the part of the weight that this rank has in memory."""
    return zero3.sharded_weight(param) if zero3.is_partitioned(param) and not zero3.is_gathered(param) else param.data


def follow_storage(module: nn.Module) -> None:
    """Updates the cached `ShardedTensor`s after an engine has moved the shards, so that the old memory is freed."""
    for param in module.parameters():
        if (owner := owner_of(param)) and record_of(param).sharded is not None:
            owner.sharded_weight(param)
