"""Brings a bucket's weights and gradients to their owners, and the new weights back to the master shards."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from dszero.distributed import ranks
from dszero.state.flat_shard import FlatShardSpec
from dszero.state.params import owners as storage
from dszero.state.sharded_tensor import from_chunks, to_chunks
from dszero.state.sparse import to_sparse
from dszero.state.unguarded import runs_unguarded
from dszero.zero.engine import Engine
from dszero.zero.optim.exchange import Exchange
from dszero.zero.optim.stand_ins import holding


def split_into_buckets(engine: Engine, params: Sequence[Tensor], owners: Mapping[Tensor, int]) -> list[list[Tensor]]:
    """Each bucket has some work for every rank, and moves about as much as one of the engine's reduce buckets."""
    count = ranks.world_size()
    limit = engine.config["zero_optimization"].get("reduce_bucket_size", 0) // count or float("inf")
    queues: dict[int | None, list[list[Tensor]]] = {}
    sizes: dict[int | None, float] = {}
    # Largest first, so that the ranks have alike work in each bucket.
    for param in sorted(params, key=lambda param: -engine.shards[param].shape.numel()):
        owner = owners.get(param)
        if sizes.get(owner, limit) >= limit:
            queues.setdefault(owner, []).append([])
            sizes[owner] = 0
        queues[owner][-1].append(param)
        sizes[owner] += engine.shards[param].shape.numel() / (count if owner is None else 1)
    return [[*itertools.chain(*parts)] for parts in itertools.zip_longest(*queues.values(), fillvalue=[])] or [[]]


class Bucket:
    """Starts to gather when it is built. A parameter without an owner is stepped by every rank, on its own shard."""

    @torch.no_grad()
    @runs_unguarded
    def __init__(
        self,
        engine: Engine,
        params: Sequence[Tensor],
        owners: Mapping[Tensor, int],
        stored: Mapping[Tensor, Tensor],
        gradients: Mapping[Tensor, Tensor],
        used_rows: Mapping[Tensor, Tensor],
    ) -> None:
        """`stored` has the parameters' data, and `gradients` this rank's shards of their gradients."""
        self._engine = engine
        self._owners = owners
        self._used_rows = used_rows
        self._exchange = Exchange(engine.device)
        self._masters = {p: stored[p] if engine.shards[p].master is p else engine.shards[p].master for p in params}
        self._weights: dict[Tensor, Tensor] = {}
        self._gradients: dict[Tensor, Tensor] = {}
        self._moved = {p for p in params if p in owners and not _is_held_by(engine.shards[p].split, owners[p])}
        for param, master in self._masters.items():
            gradient = gradients[param].to(master) if param in gradients else None
            if param in self._moved:
                self._bring(param, stored[param], gradient)
            elif owners.get(param, ranks.rank()) == ranks.rank():
                self._weights[param] = master.detach()
                if gradient is not None:  # The engine reuses its memory, and an owner may keep it as state.
                    self._gradients[param] = gradient.clone() if param in owners else gradient
        self._exchange.start()

    def _bring(self, param: Tensor, stored: Tensor, gradient: Tensor | None) -> None:
        master = self._masters[param]
        if storage.owner_of(param) or stored.dtype != master.dtype:
            self._gather(param, master, self._weights)
        elif self._owners[param] == ranks.rank():  # Every rank has this weight in full precision.
            self._weights[param] = stored.to(self._engine.state_device, copy=True).reshape(-1)
        if gradient is not None:
            self._gather(param, gradient.contiguous(), self._gradients)

    def _gather(self, param: Tensor, own: Tensor, wholes: dict[Tensor, Tensor]) -> None:
        shard = self._engine.shards[param]
        assert shard.split is not None
        if self._owners[param] == ranks.rank():
            wholes[param] = torch.empty(shard.shape.numel(), dtype=own.dtype, device=self._engine.state_device)
        self._exchange.gather(own, shard.split, self._owners[param], wholes.get(param))

    @contextmanager
    def in_parameters(self) -> Iterator[None]:
        """Puts this rank's part into its parameters, which must be `redirected`."""
        self._exchange.wait()
        gradients = self._gradients
        self._gradients = {}
        with ExitStack() as scope:
            for param in self._weights:
                self._weights[param] = self._shaped(param, self._weights[param])
                gradient = self._shaped(param, gradients.pop(param)) if param in gradients else None
                if gradient is not None and param in self._used_rows:
                    gradient = to_sparse(gradient, self._used_rows[param])
                scope.enter_context(holding(param, self._weights[param], gradient))
            yield

    def _shaped(self, param: Tensor, flat: Tensor) -> Tensor:
        shard = self._engine.shards[param]
        return from_chunks(flat.view(shard.shape), shard.split) if param in self._owners and shard.split else flat

    @torch.no_grad()
    def send_back(self) -> Exchange:
        """Starts to copy the new weights to the masters."""
        exchange = Exchange(self._engine.device)
        for param, master in self._masters.items():
            weight = self._weights.pop(param, None)
            if param in self._moved and (split := self._engine.shards[param].split):
                whole = None if weight is None else to_chunks(weight.to(master.dtype), split)
                exchange.scatter(whole, split, self._owners[param], master)
            elif weight is not None and weight.data_ptr() != master.data_ptr():
                master.copy_(weight.reshape(master.shape))
        return exchange.start()


def _is_held_by(split: FlatShardSpec | None, rank: int) -> bool:
    """Whether `rank` alone has the whole tensor, so that it steps its master in place and no rank waits for it."""
    return split is not None and len(split.holders()) == 1 and rank in split.holders()
