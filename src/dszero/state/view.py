"""The shard view gives access to a module's weights, gradients and optimizer state, however they are sharded.

Weights are in the module, gradients in `p.grad` and optimizer state in `optimizer.state`, as in plain torch. Each is a
plain tensor or a `ShardedTensor`. All of them outlive the engine, so the layout can be changed by restarting it.
"""

import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dszero.distributed import order, ranks
from dszero.errors import PipelineError, ShardError
from dszero.state.flat_shard import FlatShardSpec
from dszero.state.gradients import all_gather_gradients, set_gradient
from dszero.state.masters import MasterShard, merge_edits
from dszero.state.optim.placement import Placement
from dszero.state.optim.sharding import Sharding, sharding_of
from dszero.state.optim.whole import state_tensors
from dszero.state.owned_tensor import OwnedTensor
from dszero.state.params import owners
from dszero.state.params.record import shape_of
from dszero.state.sharded_tensor import ShardedTensor, all_gather_in_place, full_tensor, local, local_shard, resharded
from dszero.state.unguarded import runs_unguarded
from dszero.utils.dtypes import has_master

_views: "weakref.WeakKeyDictionary[ShardView, None]" = weakref.WeakKeyDictionary()


def view_of(param: Tensor) -> "ShardView | None":
    """Returns the view of the most recent run that included `param`."""
    return next((view for view in reversed(list(_views)) if param in view.params), None)


class RunningEngine(Protocol):
    """The interface that `ShardView` needs from the engine that currently trains its module."""

    shards: dict[Tensor, MasterShard]
    device: torch.device
    state_device: torch.device

    def store(self, tensors: Iterable[Tensor]) -> None: ...

    def recall_state(self) -> None: ...

    def keep_for_backward(self, param: Tensor) -> None: ...

    def without_gathering(self, module: nn.Module) -> AbstractContextManager[None]: ...


class ShardView:
    def __init__(self, module: nn.Module, optimizer_sharding: str = "auto") -> None:
        self.module = module
        self.optimizer_sharding = optimizer_sharding
        self.params: set[Tensor] = set()
        self.optimizers: Sequence[Optimizer] = []
        self.engine: RunningEngine | None = None
        self.masters: dict[Tensor, Tensor] = {}
        """The fp32 copies of half-precision weights."""
        self.readable: set[Tensor] = set()
        """The parameters whose gradient is fully reduced, and not yet consumed by an optimizer step."""
        self.all_gathers_gradients = False
        self.in_step = False
        self.in_micro_batch = False
        self.sparse_rows: dict[Tensor, Tensor] = {}
        """For each weight whose gradient would be sparse, a mask of the rows that this rank has used."""
        self.in_optimizer = False
        """Whether an optimizer's own code is running, on the tensors that were prepared for it."""
        self.offloaded_kinds: Collection[str] = ()
        """The kinds of state that `dszero.offloaded` has moved to the host."""
        self._placements: weakref.WeakKeyDictionary[Optimizer, Placement] = weakref.WeakKeyDictionary()
        self._unsent: dict[int, tuple[Tensor, FlatShardSpec]] = {}

    def attach(self) -> None:
        """Registers this view, so that `view_of` returns it for the module's current parameters."""
        self.params = set(self.module.parameters())
        _views.pop(self, None)
        _views[self] = None

    def trainable(self) -> list[nn.Parameter]:
        """Returns the parameters that an engine must train. One frozen mid-run stays, as it may be unfrozen again."""
        covered = self.engine.shards if self.engine else {}
        params = self.module.parameters()
        return [p for p in params if (p.requires_grad or p in covered) and shape_of(p).numel()]

    def sharding_of(self, optimizer: Optimizer) -> Sharding:
        return sharding_of(optimizer, self.optimizer_sharding)

    def is_elementwise(self, optimizer: Optimizer) -> bool:
        return self.sharding_of(optimizer).way == "elementwise"

    def connect(self, engine: RunningEngine) -> None:
        """Reshards the master weights and optimizer state to the layout of an engine that has just started."""
        self.engine = engine
        if engine.shards:
            self.place_optimizer_state(self.masters)

    def disconnect(self, healthy: bool) -> None:
        """Detaches the view from its engine, and must run before that stops. It communicates only if `healthy`."""
        self.recall_state()
        if healthy:
            self.send_local_writes()
        self.engine = None
        self.readable = set()
        self._unsent = {}

    def place_optimizer_state(self, masters: dict[Tensor, Tensor]) -> None:
        """Reshards `masters` and the optimizer state to the engine's layout, one tensor at a time."""
        assert self.engine is not None
        shards = self.engine.shards
        device = self.engine.state_device
        for param, master in list(masters.items()):
            if not has_master(param) or master.shape != shape_of(param):
                self.masters.pop(param, None)
            elif param in shards:
                shards[param].master.copy_(local(resharded(master, shards[param].split, device)))
                self.masters.pop(param, None)
            else:
                self.masters[param] = resharded(master, self.shard_spec_of(param), device)
        self.masters.update({p: shard.wrap(shard.master) for p, shard in shards.items() if has_master(p)})
        for optimizer in self.optimizers:
            self.place_state_of(optimizer, is_due=True)

    def place_state_of(self, optimizer: Optimizer, is_due: bool = False) -> Placement:
        """Reshards one optimizer's state, if that `is_due` or the user has changed the optimizer since."""
        engine = self.engine
        assert engine is not None
        sharding = self.sharding_of(optimizer)
        placement = self._placements.get(optimizer)
        if placement is None or placement.sharding.way != sharding.way:
            placement = self._placements[optimizer] = Placement(sharding, self.module)
            is_due = True
        placement.sharding = sharding
        is_replicated = any(shard.split is None for shard in engine.shards.values())

        def split_of(param: Tensor) -> FlatShardSpec | None:
            if param in engine.shards:
                return engine.shards[param].split
            return None if is_replicated or param not in self.params else self.shard_spec_of(param)

        placement.assign(optimizer, split_of, engine.shards)
        if is_due or (sharding.way != "elementwise" and not placement.is_in_place(optimizer, split_of)):
            placement.place(optimizer, split_of, engine.state_device)
            engine.store(state_tensors(optimizer))
        return placement

    def replicate_state_of(self, optimizer: Optimizer) -> None:
        """Gives each rank all of the optimizer's state, on the host. Every rank must call this."""
        self._placements.pop(optimizer, None)
        Placement(Sharding("replicated", None), self.module).place(optimizer, lambda _: None, torch.device("cpu"))

    def recall_state(self) -> None:
        """Moves state that adaptive offload has evicted back to the device. The next forward evicts it again."""
        if self.engine:
            self.engine.recall_state()

    def require_present(self) -> None:
        if self.offloaded_kinds:
            raise ShardError("The training state is on the host. Leave `dszero.offloaded` first.")

    def require_all_ranks(self) -> None:
        if self.in_micro_batch:
            raise PipelineError(
                "Reading sharded state needs every rank, and inside a step the stages of a pipeline are at "
                "different micro-batches. Move the call to a hook, such as on_train_batch_end."
            )

    def names(self, params: Iterable[Tensor]) -> list[str]:
        wanted = set(params)
        return [name for name, param in self.module.named_parameters() if param in wanted]

    def shard_spec_of(self, param: Tensor) -> FlatShardSpec:
        """Returns the shard spec for all tensors that belong to `param`. Replicated elements are split evenly."""
        shard = self.engine.shards.get(param) if self.engine else None
        owner = owners.owner_of(param)
        split = (shard and shard.split) or (owner.sharded_weight(param).split if owner else None)
        return split.deduplicated() if split else FlatShardSpec.even(shape_of(param).numel(), ranks.world_size())

    @runs_unguarded
    def weight(self, param: Tensor) -> Tensor:
        """Returns the weight as the module stores it, as opposed to its fp32 master."""
        owner = owners.owner_of(param)
        if owner is None or owner.is_gathered(param):
            return param.data
        shard = owner.sharded_weight(param)
        return ShardedTensor(shard.local, shard.split, shard.shape)  # Unlike the user's alias, its copies stay shards.

    def master(self, param: Tensor) -> Tensor:
        """Returns the weight in full precision. The result may alias the live storage, so do not write to it."""
        weight = self.weight(param)
        master = self.masters.get(param)
        if master is None:
            return weight
        if not isinstance(master, ShardedTensor):
            return merge_edits(master.to(weight.device), full_tensor(weight))
        merged = merge_edits(master.local.to(weight.device), local_shard(weight, master.split))
        return ShardedTensor(merged, master.split, master.shape)

    def storages_of_weight(self, param: Tensor) -> list[Tensor]:
        """Returns every tensor that a new value of the weight must be written to."""
        owner = owners.owner_of(param)
        storages = owner.storages(param) if owner else [param]
        return [
            storage if isinstance(storage, ShardedTensor) else storage.data
            for storage in (*storages, self.masters.get(param))
            if storage is not None
        ]

    @torch.no_grad()
    def assign(self, target: Tensor, value: Tensor) -> None:
        """Copies `value` to `target` in place. A full `target` gets other ranks' shards in `send_local_writes`.

        This all-gathers only if the two are sharded in ways that no local slice can match.
        """
        if isinstance(target, OwnedTensor):
            target.write_back(full_tensor(value))
        elif isinstance(target, ShardedTensor):
            target.local.copy_(local_shard(value, target.split))
        elif isinstance(value, ShardedTensor):
            if not target.is_contiguous() or value.split.rows > 1:
                value = full_tensor(value)
                target.copy_(value)
                return
            local_shard(target, value.split).copy_(value.local)
            self._unsent[target.data_ptr()] = (target, value.split)
        else:
            target.copy_(value)

    def send_local_writes(self) -> None:
        unsent = self._unsent
        self._unsent = {}
        for target, split in unsent.values():
            all_gather_in_place(target, split)

    @contextmanager
    def gathered(self, modules: Sequence[nn.Module], params: Sequence[Tensor], grads: bool) -> Iterator[None]:
        if "weights" in self.offloaded_kinds or (grads and "gradients" in self.offloaded_kinds):
            self.require_present()
        self.require_all_ranks()
        self.send_local_writes()
        if self.engine and any(map(owners.owner_of, params)):
            order.meet(order.CollectiveOp("enters `dszero.gathered`", "Every rank must enter it.", len(params)))
        holder = object()
        sharded = {p: p.grad for p in params if grads and isinstance(p.grad, ShardedTensor)}
        with ExitStack() as scope:
            for param in params:
                if owner := owners.owner_of(param):
                    owner.all_gather(param, holder)
                    scope.callback(self._release, owner, param, holder)
            all_gather_gradients(sharded)
            scope.callback(self._shard_gradients_again, sharded)
            for module in modules if self.engine else ():
                scope.enter_context(self.engine.without_gathering(module))  # type: ignore[union-attr]
            yield

    def _release(self, owner: owners.Owner, param: Any, holder: object) -> None:
        if self.engine and self.in_step and torch.is_grad_enabled():  # Backward may need the full weight.
            self.engine.keep_for_backward(param)
        owner.release(param, holder)

    def _shard_gradients_again(self, sharded: dict[Tensor, ShardedTensor]) -> None:
        for param, gradient in sharded.items():
            if param.grad is not None:
                self.assign(gradient, param.grad)
                set_gradient(param, gradient)
