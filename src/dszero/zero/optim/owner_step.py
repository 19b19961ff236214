"""Prepares the parameters and the state for a step by owner, and shares its outcome with all ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from dszero.distributed import ranks
from dszero.errors import ShardError
from dszero.state.gather_on_use import GatheredOnUse
from dszero.state.gradients import parameters_of
from dszero.state.optim import agreement, whole
from dszero.state.optim.mirror import Mirror
from dszero.state.params.record import shape_of
from dszero.state.sharded_tensor import local
from dszero.state.sparse import take_used_rows
from dszero.state.unguarded import unguarded
from dszero.utils.dtypes import master_dtype
from dszero.utils.nested import swap_tensors
from dszero.utils.patching import replaced
from dszero.utils.valueless import Valueless
from dszero.zero.engine import Engine
from dszero.zero.optim.buckets import Bucket
from dszero.zero.optim.stand_ins import redirected


class _Absent(Valueless):
    @override
    def refuse(self, use: str) -> NoReturn:
        raise ShardError(
            f"optimizer_sharding='tensor': in the step of {self.origin}, a value of a parameter that another rank owns "
            f"{use}. Skip parameters whose grad is None, or remove the setting."
        )


class OwnerStep:
    """What one step does on this rank before and after the optimizer's own code."""

    def __init__(self, engine: Engine, optimizer: Optimizer) -> None:
        engine.prepare_for_step()
        placement = engine.view.place_state_of(optimizer)
        params = parameters_of(optimizer)
        self.owners = placement.owners
        self.trained = [param for param in params if param in engine.shards]
        self.others = [param for param in params if param not in engine.shards]
        with unguarded():
            self.gradients = {p: engine.shard_of(p, p.grad) for p in self.trained if p.grad is not None}
        engine.require_sharded(self.trained)
        self._rows = take_used_rows(engine.view, self.gradients)
        self._engine = engine
        self._optimizer = optimizer
        self._shared = placement.shared(optimizer)
        self._is_known = placement.sharding.has_buckets
        self._own = [param for param in self.trained if self.owners.get(param) == ranks.rank()]
        self._flat = [p for p in self.trained if p not in self.owners and engine.shards[p].split]
        self._stored: dict[Tensor, Tensor] = {}
        self._failure: Exception | None = None

    def bucket(self, params: list[Tensor]) -> Bucket:
        return Bucket(self._engine, params, self.owners, self._stored, self.gradients, self._rows)

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        """Keeps an error until the end, since the other ranks wait for this one's weights."""
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error

    @contextmanager
    def running(self) -> Iterator["OwnerStep"]:
        engine = self._engine
        optimizer = self._optimizer
        mirror = Mirror(optimizer, engine.device, self._shared)
        before: dict[int, bytes] = {}
        with self.noting_failure():
            before = mirror.outlines(self._own) if self._is_known else {}
        groups = None if self._is_known else agreement.GroupChanges(optimizer, self.owners, self.gradients)
        with engine.editing_masters():
            with unguarded():
                self._stored = {param: param.data for param in self.trained}
            self._unwrap_state()
            try:
                with redirected(self.trained, self._absent_weight), replaced(engine.view, "in_optimizer", True):
                    yield self
            finally:
                self._wrap_state()
        changed: dict[int, bytes] = {}
        with self.noting_failure():
            changed = {key: new for key, new in mirror.outlines(self._own).items() if new != before.get(key)}
        if groups or ranks.any_rank(bool(changed or self._failure)):
            failure = self._failure and f"{type(self._failure).__name__}: {self._failure}"
            outlines, changes, failures = zip(
                *ranks.all_gather_object((changed, groups and groups.own(), failure)), strict=True
            )
            mirror.adopt(outlines)
            self._raise_first(failures)
            if groups:
                groups.merge(changes)
        engine.store(whole.state_tensors(optimizer))

    def _raise_first(self, failures: tuple[str | None, ...]) -> None:
        if self._failure:
            raise self._failure
        for rank, failure in enumerate(failures):
            if failure:
                raise ShardError(f"The step of {type(self._optimizer).__name__} failed on rank {rank}. {failure}")

    def _absent_weight(self, param: Tensor) -> Tensor:
        form = torch.empty(shape_of(param), dtype=master_dtype(param.dtype), device="meta")
        return self._absent(form, self._engine.state_device).requires_grad_(param.requires_grad)

    def _absent(self, like: Tensor, device: torch.device) -> Tensor:
        return _Absent(like, device, type(self._optimizer).__name__)

    def _unwrap_state(self) -> None:
        self._swap(self._own, whole.unwrapped)
        self._swap(self._flat, local)
        if not self._is_known:
            elsewhere = [param for param in self.trained if self.owners.get(param, ranks.rank()) != ranks.rank()]
            self._swap(
                elsewhere, lambda each: self._absent(each, each.device) if isinstance(each, GatheredOnUse) else each
            )

    def _wrap_state(self) -> None:
        kept = set(map(id, self._shared))
        self._swap(
            self._own, lambda each: each if id(each) in kept or whole.is_on(each, ranks.rank()) else whole.owned(each)
        )
        for param in self._flat:
            state = self._optimizer.state.get(param, {})
            state |= {key: self._engine.shards[param].wrap_state(value) for key, value in state.items()}

    def _swap(self, params: list[Tensor], change: Callable[[Tensor], Tensor]) -> None:
        for table in whole.tables_of(self._optimizer).values():
            for param in filter(table.__contains__, params):
                table[param] = swap_tensors(table[param], change)
