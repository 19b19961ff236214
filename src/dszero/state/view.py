"""The shard view: a module's weights, gradients and optimizer state, wherever they lie at the moment.

Weights are in the module, gradients in `p.grad` and optimizer state in `optimizer.state`, as in plain torch. Each is
an ordinary tensor or a `ShardedTensor`. All of them outlive the engine, so a change of layout is a stop and a start.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dszero.distributed import ranks
from dszero.errors import PipelineError, ShardError, some
from dszero.state.elementwise import is_elementwise
from dszero.state.flat_shard import FlatShardSpec
from dszero.state.gradients import all_gather_gradients, parameters_of, set_gradient
from dszero.state.params import owners, zero3
from dszero.state.sharded_tensor import ShardedTensor, all_gather_in_place, full_tensor, local, local_shard, resharded
from dszero.zero.engine import Engine
from dszero.zero.layouts import Stage3Layout
from dszero.zero.layouts.base import merge_edits
from dszero.zero.offload.adaptive import AdaptiveOffload
from dszero.zero.optim.proxy import place_state

_views: "weakref.WeakKeyDictionary[ShardView, None]" = weakref.WeakKeyDictionary()


def view_of(param: Tensor) -> "ShardView | None":
    """The view of the latest run that `param` was part of."""
    return next((view for view in reversed(list(_views)) if param in view.params), None)


class ShardView:
    def __init__(self, module: nn.Module, optimizer_sharding: str = "auto") -> None:
        self.module, self.optimizer_sharding = module, optimizer_sharding
        self.params: set[Tensor] = set()
        self.optimizers: Sequence[Optimizer] = []
        self.engine: Engine | None = None
        self.adaptive: AdaptiveOffload | None = None
        self.masters: dict[Tensor, Tensor] = {}
        """The fp32 copies of half-precision weights."""
        self.readable: set[Tensor] = set()
        """The parameters whose gradient is complete, and not yet spent by a step."""
        self.keeps_gradients_whole = False
        self.in_step = False
        self.in_micro_batch = False
        self.offloaded_kinds: Collection[str] = ()
        """The kinds of state that are on the host."""
        self._frozen: list[nn.Parameter] = []
        self._is_elementwise: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self._unsent: dict[int, tuple[Tensor, FlatShardSpec]] = {}

    def attach(self) -> None:
        """Make this the view that `view_of` finds for the module's parameters as they are now."""
        self.params = set(self.module.parameters())
        _views.pop(self, None)
        _views[self] = None

    def trainable(self) -> list[nn.Parameter]:
        """What an engine must cover. A parameter that was frozen in mid-run stays, since it may only be toggled."""
        covered = self.engine.shards if self.engine else {}
        params = self.module.parameters()
        return [p for p in params if (p.requires_grad or p in covered) and zero3.shape_of(p).numel()]

    def is_elementwise(self, optimizer: Optimizer) -> bool:
        """Whether the optimizer's state is sharded. Else every rank has all of it."""
        if optimizer not in self._is_elementwise:
            self._is_elementwise[optimizer] = is_elementwise(optimizer, self.optimizer_sharding)
        return self._is_elementwise[optimizer]

    def needs_restart(self) -> bool:
        """Whether something trains that the running engine does not cover. Stage 3 must know frozen weights too."""
        if any(param.requires_grad for param in self._frozen):
            return True
        if self.engine and isinstance(self.engine.layout, Stage3Layout):
            return not self.params.issuperset(self.module.parameters())
        added = {param for optimizer in self.optimizers for param in parameters_of(optimizer)} - self.params
        return bool(added) and not added.isdisjoint(self.module.parameters())

    def start(self, build: Callable[[], Engine]) -> None:
        """Start the engine that `build` makes, in place of any that runs, and move the state to it."""
        self._stop_engine(healthy=True)
        self.attach()
        self.engine = build()
        self._frozen = [p for p in self.module.parameters() if p not in self.engine.shards and not p.requires_grad]
        if self.engine.shards:
            self.place_optimizer_state(self.masters)

    def place_optimizer_state(self, masters: dict[Tensor, Tensor]) -> None:
        """Cut `masters` and the optimizers' state, one tensor at a time, to what this rank holds under the engine."""
        assert self.engine is not None
        shards, device = self.engine.shards, self.engine.state_device
        for param, master in list(masters.items()):
            if param.dtype == torch.float32:
                self.masters.pop(param, None)
            elif param in shards:
                shards[param].master.copy_(local(resharded(master, shards[param].split, device)))
                self.masters.pop(param, None)
            else:
                self.masters[param] = resharded(master, self.split_of(param), device)
        self.masters.update({p: shard.wrap(shard.master) for p, shard in shards.items() if p.dtype != torch.float32})
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                for param in filter(optimizer.state.__contains__, group["params"]):
                    split = shards[param].split if param in shards else self._resting_split(param)
                    split = split if self.is_elementwise(optimizer) else None
                    place_state(optimizer.state[param], group, zero3.shape_of(param), split, device)
                    self.engine.store(optimizer.state[param])

    def _resting_split(self, param: Tensor) -> FlatShardSpec | None:
        assert self.engine is not None
        replicated = any(shard.split is None for shard in self.engine.shards.values())
        return None if replicated or param not in self.params else self.split_of(param)

    def stop(self, *, healthy: bool, unshard: bool) -> None:
        """Stop the engine. Optimizer state stays sharded, and so do partitioned weights unless `make_whole`."""
        if self.engine is not None:
            for param in self.engine.shards:
                param.grad = None
            self.engine.pending = False
        self._stop_engine(healthy)
        self.masters = {param: master.to("cpu") for param, master in self.masters.items()}
        if unshard:
            owners.unshard(self.module)

    def _stop_engine(self, healthy: bool) -> None:
        self.recall_state()
        self.adaptive = None
        if healthy:
            self.send_local_writes()
        if self.engine is not None:
            engine, self.engine = self.engine, None
            engine.stop(healthy)
        self.readable, self._unsent, self._frozen = set(), {}, []

    def backward(
        self, run: Callable[[], None], loss: Tensor | None = None, *, sync: bool = True, scale: float | None = None
    ) -> None:
        assert self.engine is not None
        self.require_present()
        self.send_local_writes()
        if self.adaptive:
            self.adaptive.before_backward(will_step=sync)
        self.engine.backward(run, loss, sync, scale)
        if self.adaptive:
            self.adaptive.after_backward()
        self.readable = set(self.engine.shards) if sync else set()
        if thawed := {param for param in self._frozen if param.requires_grad and param.grad is not None}:
            raise ShardError(
                f"{some(self.names(thawed))}: unfrozen for the first time inside a training step, which is too late "
                "for the engine. Unfreeze before the step, for instance in on_train_batch_start."
            )

    def reduce_pending(self, scale: float | None) -> None:
        """Finish a window whose last backward did not reduce."""
        if self.engine is not None and self.engine.pending:
            self.backward(lambda: None, scale=scale)

    def prepare_for_step(self, are_gradients_final: bool = True) -> None:
        """Complete the gradients and the weights that an optimizer is about to read."""
        assert self.engine is not None
        self.require_present()
        self.reduce_pending(scale=None)
        self.recall_state()
        self.send_local_writes()
        if are_gradients_final:
            self.engine.require_no_stray_gradients()

    def recall_state(self) -> None:
        """Bring back what adaptive offload has moved out. The next forward moves it out again."""
        if self.adaptive:
            self.adaptive.recall()

    def require_present(self) -> None:
        if self.offloaded_kinds:
            raise ShardError("The training state is on the host. Leave `dszero.offloaded` first.")

    def require_all_ranks(self) -> None:
        if self.in_micro_batch:
            raise PipelineError(
                "dszero.tensors and dszero.gathered need every rank, and inside a step the stages of a pipeline are at "
                "different micro-batches. Move the call to a hook, such as on_train_batch_end."
            )

    def names(self, params: Iterable[Tensor]) -> list[str]:
        wanted = set(params)
        return [name for name, param in self.module.named_parameters() if param in wanted]

    def split_of(self, param: Tensor) -> FlatShardSpec:
        """This rank's slice of everything that belongs to `param`. What every rank holds whole is dealt out evenly."""
        shard = self.engine.shards.get(param) if self.engine else None
        owner = owners.owner_of(param)
        split = (shard and shard.split) or (owner.slices(param).split if owner else None)
        return split.deduplicated() if split else FlatShardSpec.even(zero3.shape_of(param).numel(), ranks.world_size())

    def weight(self, param: Tensor) -> Tensor:
        """The module's own weight."""
        owner = owners.owner_of(param)
        return owner.slices(param) if owner and not owner.is_gathered(param) else param.data

    def master(self, param: Tensor) -> Tensor:
        """The weight at its full precision. It may be the storage itself, so it is not for writing."""
        weight, master = self.weight(param), self.masters.get(param)
        if master is None:
            return weight
        if not isinstance(master, ShardedTensor):
            return merge_edits(master.to(weight.device), full_tensor(weight))
        merged = merge_edits(master.local.to(weight.device), local_shard(weight, master.split))
        return ShardedTensor(merged, master.split, master.shape)

    def storages_of_weight(self, param: Tensor) -> list[Tensor]:
        """Every tensor that a new value of the weight must reach."""
        owner = owners.owner_of(param)
        storages = owner.storages(param) if owner else [param]
        return [
            home if isinstance(home, ShardedTensor) else home.data
            for home in (*storages, self.masters.get(param))
            if home is not None
        ]

    @torch.no_grad()
    def assign(self, target: Tensor, value: Tensor) -> None:
        """Copy without communication. The other ranks' slices of a whole target follow in `send_local_writes`."""
        if isinstance(target, ShardedTensor):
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
        unsent, self._unsent = self._unsent, {}
        for target, split in unsent.values():
            all_gather_in_place(target, split)

    @contextmanager
    def gathered(self, modules: Sequence[nn.Module], params: Sequence[Tensor], grads: bool) -> Iterator[None]:
        if "weights" in self.offloaded_kinds or (grads and "gradients" in self.offloaded_kinds):
            self.require_present()
        self.require_all_ranks()
        self.send_local_writes()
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
                scope.enter_context(self.engine.layout.without_gathering(module))  # type: ignore[union-attr]
            yield

    def _release(self, owner: owners.Owner, param: Any, holder: object) -> None:
        if self.engine and self.in_step and torch.is_grad_enabled():  # The loss may depend on the whole weight.
            self.engine.layout.keep_for_backward(param)
        owner.release(param, holder)

    def _shard_gradients_again(self, sharded: dict[Tensor, ShardedTensor]) -> None:
        for param, gradient in sharded.items():
            if param.grad is not None:
                self.assign(gradient, param.grad)
                set_gradient(param, gradient)
