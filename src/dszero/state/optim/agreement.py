"""Checks the user's word that an optimizer is per-tensor: all but the parameters' own state is equal on all ranks."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import keystr, tree_flatten_with_path

from dszero.distributed import order, ranks
from dszero.errors import ShardError
from dszero.state.gather_on_use import GatheredOnUse
from dszero.utils.checksum import checksum
from dszero.utils.valueless import Valueless

_PLAIN = (type(None), bool, int, float, str)
Changes = dict[int, dict[str, Any]]
"""The new plain values of each group, by its index."""


class GroupChanges:
    """Follows what a step writes into the groups. A rank that stepped nothing of a group may have skipped it."""

    def __init__(self, optimizer: Optimizer, owners: Mapping[Tensor, int], used: Collection[Tensor]) -> None:
        self._optimizer = optimizer
        own = {param for param in used if owners.get(param, ranks.rank()) == ranks.rank()}
        groups = enumerate(optimizer.param_groups)
        self._before = {index: dict(group) for index, group in groups if not own.isdisjoint(group["params"])}

    def own(self) -> Changes:
        return {
            index: {
                key: value
                for key, value in self._optimizer.param_groups[index].items()
                if type(value) in _PLAIN and repr(value) != repr(before.get(key, ...))
            }
            for index, before in self._before.items()
        }

    def merge(self, heard: Sequence[Changes]) -> None:
        for index, group in enumerate(self._optimizer.param_groups):
            first, *others = [changes[index] for changes in heard if index in changes] or [{}]
            for other in others:
                for key in sorted(first.keys() | other.keys()):
                    if repr(first.get(key)) != repr(other.get(key)):
                        raise _not_per_tensor(self._optimizer, f"{key!r} of group {index}")
            group.update(first)


def require_equal_outside_owners(optimizer: Optimizer, state_dict: Any) -> None:
    """Finds state that is not kept by parameter, of which a checkpoint would have only rank 0's part."""
    own = {keystr(path): _digest(leaf) for path, leaf in tree_flatten_with_path(state_dict)[0]}
    if heard := order.differing(sorted(own.items())):
        differing = set().union(*heard) - set(heard[0]).intersection(*heard)
        raise _not_per_tensor(optimizer, f"state_dict(){min(differing)[0]}")


def _digest(leaf: Any) -> str:
    if isinstance(leaf, Valueless):
        return f"absent on rank {ranks.rank()}"
    if isinstance(leaf, Tensor) and not isinstance(leaf, GatheredOnUse) and not leaf.requires_grad:
        return str(int(checksum(leaf.reshape(-1))))
    return repr(leaf) if type(leaf) in _PLAIN else ""


def _not_per_tensor(optimizer: Optimizer, what: str) -> ShardError:
    return ShardError(
        f"optimizer_sharding='tensor': {what} of {type(optimizer).__name__} differs between the ranks. So its step "
        "couples the parameters, or keeps their state elsewhere than in a dict keyed by parameter. Remove the setting."
    )
