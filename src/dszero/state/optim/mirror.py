"""Tells the other ranks what an owner's state looks like: its containers and plain values, without tensors' values."""

import io
import pickle
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dszero.distributed import ranks
from dszero.errors import ShardError
from dszero.state.gradients import parameters_of
from dszero.state.optim import whole
from dszero.state.sharded_tensor import ShardedTensor

Outlines = dict[int, bytes]
"""The pickled state of some parameters, by their position among the shared objects."""


class Mirror:
    def __init__(self, optimizer: Optimizer, device: torch.device, shared: Sequence[Any]) -> None:
        """`shared` is what a parameter's state may refer to, and every rank has its own of."""
        self._optimizer = optimizer
        self._device = device
        self._shared = shared
        self._positions = {id(each): position for position, each in enumerate(self._shared)}

    def outlines(self, params: Collection[Tensor]) -> Outlines:
        tables = whole.tables_of(self._optimizer)
        found = {}
        for param in params:
            stream = io.BytesIO()
            try:
                _Outliner(stream, self._positions).dump(
                    {key: each[param] for key, each in tables.items() if param in each}
                )
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise ShardError(
                    f"The state of {type(self._optimizer).__name__} cannot be pickled ({error}), so it cannot be "
                    "sharded by owner. Set optimizer_sharding='replicated'."
                ) from error
            found[self._positions[id(param)]] = stream.getvalue()
        return found

    def adopt(self, heard: Sequence[Outlines]) -> None:
        """Rebuilds the state that other ranks own, from each rank's outlines."""
        tables = whole.tables_of(self._optimizer)
        for owner, outlines in enumerate(heard):
            for position, outline in outlines.items() if owner != ranks.rank() else ():
                param = self._shared[position]
                entries = _Rebuilder(outline, owner, self._device, self._shared).load()
                for key, table in tables.items():
                    if key in entries:
                        _replace(table, param, entries[key])
                    else:
                        table.pop(param, None)
        for table in tables.values():  # A loop over the state must meet the same tensor on each rank.
            table.update({param: table.pop(param) for param in parameters_of(self._optimizer) if param in table})

    def share(self, owners: Mapping[Tensor, int]) -> None:
        """Brings all ranks up to date. Every rank must call this."""
        own = self.outlines([param for param, owner in owners.items() if owner == ranks.rank()])
        self.adopt(ranks.all_gather_object(own))


def _replace(table: whole.Table, param: Tensor, state: Any) -> None:
    """Keeps the dict itself, since the user may have a reference to it."""
    if type(state) is dict and type(table.get(param)) is dict:
        table[param].clear()
        table[param].update(state)
    else:
        table[param] = state


class _Outliner(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, positions: Mapping[int, int]) -> None:
        super().__init__(stream)
        self._positions = positions

    def persistent_id(self, value: Any) -> Any:
        if id(value) in self._positions:
            return "shared", self._positions[id(value)]
        if isinstance(value, torch.nn.Module):
            raise pickle.PicklingError(f"it has a {type(value).__name__} of its own")
        if isinstance(value, torch.Generator):  # It needs the values of its tensor.
            return "pickled", pickle.dumps(value)
        if not isinstance(value, Tensor):
            return None
        if whole.is_counter(value):
            return "counter", value.item(), value.dtype
        return "owned", tuple(value.shape), value.dtype, value.is_cpu, isinstance(value, ShardedTensor)


class _Rebuilder(pickle.Unpickler):
    def __init__(self, outline: bytes, owner: int, device: torch.device, shared: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(outline))
        self._owner = owner
        self._device = device
        self._shared = shared

    def persistent_load(self, form: Any) -> Any:
        match form:
            case "shared", position:
                return self._shared[position]
            case "pickled", data:
                return pickle.loads(data)
            case "counter", value, dtype:
                return torch.tensor(value, dtype=dtype, device="cpu")
        _, shape, dtype, is_cpu, is_flat = form
        return whole.owned_by(self._owner, shape, dtype, torch.device("cpu") if is_cpu else self._device, is_flat)
