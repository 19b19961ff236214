"""One running DeepSpeed engine: its start, backward, step and stop."""

import gc
import math
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dszero.distributed import ranks
from dszero.errors import ShardError
from dszero.state.gradients import gradients_aside, set_gradient, take_gradients, unfrozen
from dszero.state.params import functorch
from dszero.state.params.owners import follow_storage, is_gathered, owner_of
from dszero.state.sharded_tensor import ShardedTensor, local, local_shard, resharded
from dszero.zero import runtime
from dszero.zero.layouts import LAYOUT_OF_STAGE, Layout, Stage3Layout
from dszero.zero.layouts.experts import ExpertLayout, counterparts
from dszero.zero.mpu import ModelParallelUnit
from dszero.zero.optim import fused
from dszero.zero.optim.proxy import ProxyOptimizer, State, is_placed, place_state, stand_in_for, step_copy
from dszero.zero.patches.experts import experts_known, is_expert, starting_with_experts


class Root(nn.Module):
    """Carries the engine's hooks, so that they mark a whole step, however often the step calls the module."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


@contextmanager
def _explaining_assertions() -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith("deepspeed."):
            raise
        raise ShardError(
            "DeepSpeed could not follow this backward. The usual cause is a weight that is used in a reentrant "
            "checkpoint and elsewhere too: pass use_reentrant=False, or use stage 1."
        ) from error


class Engine:
    """Serves all of a module's optimizers. With no `params` to train, it only gathers weights for a forward."""

    def __init__(
        self,
        module: nn.Module,
        params: Sequence[nn.Parameter],
        config: dict[str, Any],
        device: torch.device,
        fp32_gradients: bool,
    ) -> None:
        self.config, self.device, self.root = config, device, Root(module)
        self.pending = False
        """Whether `p.grad` holds local gradients that wait for a reduction."""
        self.after_autograd: Callable[[], None] = lambda: None
        """Runs at the end of each backward, before the ranks turn to its gradients."""
        self._fp32_gradients = fp32_gradients
        self._twin: ProxyOptimizer | None = None
        layout = self.layout_class(config)

        gradients = take_gradients(params)
        for param in module.parameters() if layout.partitions_state else ():
            param.data = param.data.contiguous()  # Slices are cut from the flattened weight.
        in_place = counterparts(module)
        own: list[Any] = list(dict.fromkeys(in_place.get(param, param) for param in params))
        has_groups = not issubclass(layout, Stage3Layout) and any(map(is_expert, own))
        with ExitStack() as scope, torch.inference_mode(False), runtime.starting(device, config) as deepspeed:
            scope.enter_context(experts_known(deepspeed, module))
            with starting_with_experts(deepspeed, has_groups), unfrozen([*params, *own]):
                self.deepspeed, self.layout = self._initialize(deepspeed, own)
                for param in params:
                    scope.enter_context(param.register_post_accumulate_grad_hook(self._note_arrival))
            if any(map(owner_of, module.parameters())):
                scope.enter_context(functorch.gathering_inputs())
            self._while_running = scope.pop_all()
        if in_place:
            self.layout = ExpertLayout(self.layout, params, in_place)
        follow_storage(module)
        self.shards = self.layout.shards
        self._arrivals: dict[Tensor, int] | None = None
        self._strays: dict[Tensor, tuple[weakref.ref[Tensor], int]] = {}
        self._lent: list[weakref.ref[ShardedTensor]] = []
        for owner, gradient in gradients.items():
            set_gradient(owner, resharded(gradient, self.shards[owner].split, self.state_device))

    @staticmethod
    def layout_class(config: dict[str, Any]) -> type[Layout]:
        return LAYOUT_OF_STAGE[config["zero_optimization"]["stage"]]

    def _initialize(self, deepspeed: Any, params: Sequence[nn.Parameter]) -> tuple[Any, Layout]:
        layout, self._twin = self.layout_class(self.config), ProxyOptimizer(params) if params else None
        layout.prepare(deepspeed, self.root, self.config, self.device)
        unit = ModelParallelUnit.of(self.root)
        engine = deepspeed.initialize(model=self.root, optimizer=self._twin, config=self.config, mpu=unit)[0]
        return engine, layout(engine, params)

    @property
    def state_device(self) -> torch.device:
        """Where reduced gradients, masters and the optimizer's state lie."""
        return self.device

    def store(self, state: State) -> None:
        """Take in one parameter's state, which has just been placed on `state_device`."""

    def set_batch_size(self, entries: dict[str, int]) -> None:
        """A loader from a hook exists only after the engine has started."""
        self.config.update(entries)
        vars(self.deepspeed._config).update(entries)

    def _note_arrival(self, param: Tensor) -> None:
        if self._arrivals is not None:
            self._arrivals.setdefault(param, len(self._arrivals) + 1)
        elif param.grad is not None:
            self._strays[param] = weakref.ref(param.grad), param.grad._version

    def require_no_stray_gradients(self) -> None:
        """A backward that is not the Trainer's, such as for a saliency map, is fine if its gradients are cleared."""
        strays, self._strays = self._strays, {}
        if any(
            p.grad is not None and p.grad is made() and p.grad._version == version
            for p, (made, version) in strays.items()
        ):
            raise ShardError(
                "Some gradients come from a backward that the Trainer did not run, so they are not averaged. "
                "Use self.manual_backward or torch.autograd.grad, or call zero_grad after it."
            )

    def _reclaim_gradient_memory(self, held: dict[Tensor, Tensor]) -> None:
        """A gradient that the user has kept from an earlier backward must not change with the next one."""
        in_use, lent, self._lent = {gradient.data_ptr() for gradient in held.values()}, self._lent, []
        for gradient in (reference() for reference in lent):
            if gradient is not None and gradient.local.data_ptr() in in_use:
                gradient.note_in(self._lent)
            elif gradient is not None:
                gradient.local, gradient.aliases = gradient.local.clone(), None

    @_explaining_assertions()
    def backward(self, run: Callable[[], None], loss: Tensor | None, sync: bool, scale: float | None) -> None:
        """Call `run`, a backward of `loss` times `scale`, and add the averaged, unscaled result to `p.grad`.

        Without `sync`, the reduction waits for a later backward where the layout allows it.
        """
        self.require_no_stray_gradients()
        held = {} if self.pending else self._take_gradients()
        self._reclaim_gradient_memory(held)
        defer = self.layout.can_defer and not (sync or held or self._fp32_gradients)
        reduced, in_place = self._run_and_reduce(run, loss, held, scale, defer)
        self.pending = defer
        if defer:
            return

        for param, shard in self.shards.items():
            gradient, earlier = reduced.get(param), None if param in in_place else held.get(param)
            if gradient is not None and (scale is not None or self._fp32_gradients):
                # fp16 cannot hold a small gradient once it is unscaled.
                gradient = gradient.float() if scale is None else gradient.float().div_(scale)
            if earlier is not None:
                gradient = earlier if gradient is None else gradient.add_(earlier)
            gradient = None if gradient is None else shard.wrap(gradient)
            if self.layout.reuses_gradient_memory and isinstance(gradient, ShardedTensor):
                gradient.note_in(self._lent)
            set_gradient(param, gradient)

    def _run_and_reduce(
        self, run: Callable[[], None], loss: Tensor | None, held: dict[Tensor, Tensor], scale: float | None, defer: bool
    ) -> tuple[dict[Tensor, Tensor], Collection[Tensor]]:
        """Returns this rank's share of each reduced gradient, and the parameters for which that includes `held`."""
        self.deepspeed.set_gradient_accumulation_boundary(not defer)
        in_place = self.layout.before_backward(held)
        if scale is not None:
            for param in in_place:
                held[param].mul_(scale)
        # `engine.backward` would call `loss.backward` itself, past the module's own `backward` hook.
        self.deepspeed._backward_prologue()
        arrivals = self._record_arrivals(run)
        self.after_autograd()
        used = [] if defer else self._agree_on_used_parameters(arrivals)
        self.deepspeed._backward_epilogue()
        return {} if defer else self.layout.take_reduced({*used, *in_place}), in_place

    def _record_arrivals(self, run: Callable[[], None]) -> dict[Tensor, int]:
        self._arrivals = arrivals = dict[Tensor, int]()
        try:
            run()
        finally:
            self._arrivals = None
        return arrivals

    def _agree_on_used_parameters(self, arrivals: dict[Tensor, int]) -> list[Tensor]:
        """The parameters that have a gradient on any rank."""
        params, layout = list(self.shards), self.layout
        used = [param in arrivals or layout.has_gradient(param) for param in params]
        layout.after_backward()
        order = hash(tuple(arrivals.get(param, 0) for param in params)) // 2
        *anywhere, highest, lowest = ranks.all_reduce_max([*used, order, -order])
        params = [param for param, is_used in zip(params, anywhere, strict=True) if is_used]
        layout.before_reduction(params, alike=highest == -lowest)
        for param in params:
            layout.include(param)
        return params

    def _take_gradients(self) -> dict[Tensor, Tensor]:
        """Empty `p.grad`, and return this rank's share of what was there."""
        return {param: self.share(param, gradient) for param, gradient in take_gradients(self.shards).items()}

    def share(self, param: Tensor, gradient: Tensor) -> Tensor:
        split = self.shards[param].split
        if split is None or isinstance(gradient, ShardedTensor):
            return local(gradient)
        return local_shard(gradient, split).to(self.state_device, copy=True)  # A view would keep the whole alive.

    @torch.no_grad()
    def step(self, optimizer: Optimizer, gradients: dict[Tensor, Tensor], **kwargs: Any) -> None:
        """Step `optimizer` on this rank's shares of `gradients`, and give every rank the new weights."""
        assert self._twin is not None
        if any(map(is_gathered, gradients)):
            raise ShardError("An optimizer cannot step inside `dszero.gathered`. Leave the block first.")
        group_of = {param: index for index, group in enumerate(optimizer.param_groups) for param in group["params"]}

        def update(stepped: Sequence[Tensor]) -> None:
            for params in self._in_parts([param for param in self.layout.members(stepped) if param in gradients]):
                groups: dict[int, list[Tensor]] = {}
                for param in params:
                    groups.setdefault(group_of[param], []).append(param)
                self._update(optimizer, groups, gradients, kwargs)

        self.layout.follow_edits()
        self.deepspeed.set_gradient_accumulation_boundary(True)
        self._twin.update = update
        try:
            with gradients_aside(self.shards):  # The engine clears them all.
                self.layout.step()
        finally:
            self._twin.update = None
        self.deepspeed._global_grad_norm = None

    def _in_parts(self, params: list[Tensor]) -> Iterator[list[Tensor]]:
        """A step takes fp32 copies of its gradients, and temporaries. Slices can be stepped a bucket at a time."""
        limit = self.config["zero_optimization"].get("reduce_bucket_size", math.inf)
        start, size = 0, 0
        for stop, param in enumerate(params, 1):
            size += self.shards[param].master.numel()
            if size >= limit or stop == len(params):
                yield params[start:stop]
                start, size = stop, 0

    def _update(
        self,
        optimizer: Optimizer,
        groups: dict[int, list[Tensor]],
        gradients: dict[Tensor, Tensor],
        kwargs: dict[str, Any],
    ) -> None:
        # A rank steps even the parameters of which it holds nothing, so that all ranks have the same keys and counts.
        state, copies = {}, []
        stand_ins = {
            param: stand_in_for(param, self.shards[param].master) for params in groups.values() for param in params
        }
        for index, params in groups.items():
            group = optimizer.param_groups[index]
            copies.append({**group, "params": [stand_ins[param] for param in params]})
            for param in params:
                shard, own = self.shards[param], optimizer.state.get(param, {})
                if not is_placed(own, shard.shape, shard.split):
                    place_state(own, group, shard.shape, shard.split, self.state_device)
                stand_in = stand_ins[param]
                stand_in.grad = gradients[param].to(shard.master)
                state[stand_in] = {key: local(value) for key, value in own.items()}
        self._step_slices(optimizer, copies, state, kwargs)
        for params in groups.values():
            for param in params:
                shard, stand_in = self.shards[param], stand_ins[param]
                if stand_in.data_ptr() != shard.master.data_ptr():  # The step was `p.data = ...`.
                    shard.master.copy_(stand_in)
                for key, value in state[stand_in].items():
                    if value is not local(optimizer.state[param].get(key, ...)):
                        by_element = isinstance(value, Tensor) and value.shape == shard.master.shape
                        optimizer.state[param][key] = shard.wrap(value) if by_element else value

    def _step_slices(
        self, optimizer: Optimizer, groups: list[dict[str, Any]], state: dict[Tensor, State], kwargs: dict[str, Any]
    ) -> None:
        if not kwargs and fused.can_fuse(optimizer, groups, state):
            fused.step_fused(optimizer, groups, state)
        else:
            step_copy(optimizer, groups, state, **kwargs)

    def stop(self, healthy: bool) -> None:
        """Take the engine off the module. This waits for no other rank unless `healthy`."""
        with self._while_running:
            self.layout.before_destroy(healthy)
            self.deepspeed.destroy()
            self.layout.after_destroy()
        vars(self).clear()
        gc.collect()  # The engine's buffers hang in reference cycles.
