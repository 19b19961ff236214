"""Keeps one optimizer's state where its way of stepping needs it."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dszero.config.balance import assign_owners, near_holders
from dszero.distributed import ranks
from dszero.distributed.dims import SAME_STAGE
from dszero.state.flat_shard import FlatShardSpec
from dszero.state.gradients import parameters_of
from dszero.state.optim import whole
from dszero.state.optim.flat import counts_on_device, is_placed, place_state
from dszero.state.optim.known import Group
from dszero.state.optim.mirror import Mirror
from dszero.state.optim.sharding import Sharding, with_inner
from dszero.state.params.record import shape_of, spec_of
from dszero.utils.nested import tensors_within

SplitOf = Callable[[Tensor], FlatShardSpec | None]
"""Maps a parameter to its flat shards, or to None if nothing of it is sharded."""


class Placement:
    """Each parameter's state is in flat shards, on one owner, or on all ranks."""

    def __init__(self, sharding: Sharding, module: nn.Module | None = None) -> None:
        self.sharding = sharding
        self._module = module
        self.owners: dict[Tensor, int] = {}
        """An owner is for good, so that unfreezing a layer moves no other layer's state."""

    def groups(self, optimizer: Optimizer) -> Iterator[tuple[Tensor, Group, bool]]:
        """Yields each parameter, its group, and whether it is stepped in flat shards."""
        for index, group in enumerate(optimizer.param_groups):
            is_flat = self.sharding.way == "elementwise" or index in self.sharding.flat_groups
            yield from ((param, group, is_flat) for param in group["params"])

    def assign(self, optimizer: Optimizer, split_of: SplitOf, trained: Collection[Tensor]) -> None:
        """Finds an owner for each parameter that needs one. In a pipeline, that is a rank of its stage."""
        if self.sharding.way != "tensor":
            return
        tables = whole.tables_of(optimizer).values()
        splits = {
            param: split
            for param, _, is_flat in self.groups(optimizer)
            if not is_flat
            and (param in trained or any(param in table for table in tables))
            and (split := split_of(param))
        }
        if self.owners.keys() == splits.keys():
            return
        by_ranks: dict[range, list[Tensor]] = {}
        for param in splits:
            by_ranks.setdefault(_candidates(param), []).append(param)
        owners: dict[Tensor, int] = {}
        for candidates, params in by_ranks.items():
            shapes = [shape_of(param) for param in params]
            fixed = {index: self.owners[param] for index, param in enumerate(params) if param in self.owners}
            holders = {
                index: next(iter(splits[param].holders()), 0)
                for index, param in enumerate(params)
                if index not in fixed
            }
            chosen = near_holders(assign_owners(shapes, candidates, fixed), shapes, holders)
            owners.update(zip(params, chosen, strict=True))
        self.owners = owners

    def shared(self, optimizer: Optimizer) -> list[Any]:
        """Returns what the state may refer to without owning it, in an order that is the same on all ranks."""
        nested = with_inner(optimizer)
        found = [*(param for each in nested for param in parameters_of(each)), *optimizer.param_groups, *nested]
        module = self._module if self.sharding.finest is None else None
        return [*found, *module.modules(), *module.parameters(), *module.buffers()] if module is not None else found

    def is_in_place(self, optimizer: Optimizer, split_of: SplitOf) -> bool:
        """Whether the state can be stepped. It cannot if the user has put tensors of their own into it."""
        tables = whole.tables_of(optimizer).values()
        kept = set(map(id, self.shared(optimizer)))
        for param, _, is_flat in self.groups(optimizer):
            if is_flat:
                if not is_placed(optimizer.state.get(param, {}), shape_of(param), split_of(param)):
                    return False
                continue
            tensors = tensors_within([table[param] for table in tables if param in table])
            if not all(id(each) in kept or whole.is_on(each, self.owners.get(param)) for each in tensors):
                return False
        return True

    def place(self, optimizer: Optimizer, split_of: SplitOf, device: torch.device) -> None:
        """Reshards the state, and moves it to `device`, one tensor at a time. Every rank must call this."""
        tables = whole.tables_of(optimizer).values()
        shared = self.shared(optimizer)
        kept = set(map(id, shared))
        for param, group, is_flat in self.groups(optimizer):
            if is_flat and param in optimizer.state:
                place_state(optimizer.state[param], group, shape_of(param), split_of(param), device, param.dtype)
            for table in (table for table in tables if param in table and not is_flat):
                state = table[param]
                step = state.get("step") if isinstance(state, dict) and not counts_on_device(group) else None
                if isinstance(step, Tensor) and whole.is_counter(step):
                    kept.add(id(step))
                table[param] = whole.place(state, param, self.owners.get(param), device, kept)
        if self.sharding.finest is None and self.sharding.way != "elementwise":
            whole.place_the_rest(optimizer, device, kept)
        if self.owners:
            Mirror(optimizer, device, shared).share(self.owners)


def _candidates(param: Tensor) -> range:
    spec = spec_of(param)
    if spec is None or not spec.stages:
        return range(ranks.world_size())
    size = spec.dims.size(*SAME_STAGE)
    return range(spec.stages[0] * size, (spec.stages[0] + 1) * size)
