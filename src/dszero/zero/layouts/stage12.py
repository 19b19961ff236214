"""Layout for ZeRO-1 and -2: full weights in a flat buffer, experts in a second. Each rank steps an equal partition."""

import functools
from collections.abc import Collection, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from typing_extensions import override

from dszero.distributed import ranks
from dszero.distributed.dims import ParallelDims
from dszero.state.flat_shard import FlatShardSpec
from dszero.state.masters import MasterShard
from dszero.state.params.record import model_spec_of, shape_of, spec_of
from dszero.state.spec import ParamSpec
from dszero.state.unguarded import runs_unguarded
from dszero.utils.patching import drop_attributes
from dszero.utils.recycling import Recycler
from dszero.zero.layouts.base import Layout, StateOf
from dszero.zero.layouts.gradient_order import GradientOrder
from dszero.zero.patches import reduction
from dszero.zero.patches.experts import is_expert


class Stage12Layout(Layout):
    def __init__(self, engine: Any, params: Sequence[nn.Parameter], dims: ParallelDims) -> None:
        super().__init__(engine, params, dims)
        self.zero = zero = engine.optimizer
        self.can_defer = not zero.partition_gradients
        self._process = zero.process_gradients
        self._ordering = None
        self._aside: tuple[Tensor, Tensor | None] | None = None
        if zero.partition_gradients or zero.overlap_comm:
            self._ordering = GradientOrder(
                params, zero.reduce_bucket_size, self._send, any(map(is_expert, engine.module.parameters()))
            )
            self.patches.enter_context(reduction.ordered_reduction(zero, self._on_arrival))
            is_plain = not any(map(spec_of, engine.module.parameters()))
            for param in params if is_plain and not engine.is_deepcompile_enabled() else ():
                self.patches.enter_context(param.register_hook(functools.partial(self._before_arrival, param)))
        self.patches.enter_context(reduction.external_loss_scale(zero))
        self.patches.enter_context(reduction.reduction_in_place(zero))
        self.patches.enter_context(reduction.idle_gradient_hooks(zero))
        self.patches.enter_context(reduction.picklable_parameters(p for p in params if not model_spec_of(p)))

        masters = zero.single_partition_of_fp32_groups
        self._members = dict(zip(masters, zero.bit16_groups, strict=True))
        self.group_of = {param: group for group, members in enumerate(zero.bit16_groups) for param in members}
        found = {param: shard for group in range(len(masters)) for param, shard in self._shards_in(group)}
        self.shards = {param: found[param] for param in params}
        size = sum(param.numel() for members in zero.params_in_partition for param in members)
        recycles = params[0].is_cpu and not zero.cpu_offload and zero.contiguous_gradients
        self._recycler = Recycler(size, zero.dtype, params[0].device) if recycles else None
        self._in_flat_buffer = {param: param.data for param in self.shards}
        self._no_gradients = [SimpleNamespace(flat_partition=each.new_zeros(1).expand_as(each)) for each in masters]

    def _shards_in(self, group: int) -> Iterator[tuple[Tensor, MasterShard]]:
        zero = self.zero
        place = zero.real_dp_process_group[group].rank()
        members = zero.round_robin_bit16_groups[group]
        master = zero.single_partition_of_fp32_groups[group]
        own = zero.parallel_partitioned_bit16_groups[group][place]
        if master.dtype == own.dtype and not zero.cpu_offload:
            master.data = own.data  # Saves a copy, and makes edits of the weights apply to the master.
            zero._link_all_hp_params()
        else:
            self.copies.append((master.data, own.data))
        for param, offset in zip(members, zero.round_robin_bit16_offsets[group], strict=True):
            spec = spec_of(param) or ParamSpec(param.shape, self.dims)
            split = spec.partitioned(FlatShardSpec(param.numel(), master.numel(), offset))
            yield param, MasterShard(split, shape_of(param), master.data[split.in_partition(ranks.rank())])

    @override
    def members(self, stepped: Sequence[Tensor]) -> Sequence[Tensor]:
        return [param for master in stepped for param in self._members[master]]

    @override
    def before_backward(self, held: dict[Tensor, Tensor]) -> Collection[Tensor]:
        self.zero.clear_backward_seen_flag()
        self.zero._coalesce_grad_reduction = not self.engine.is_gradient_accumulation_boundary()
        if not self.zero._coalesce_grad_reduction:
            if self._ordering:
                self._ordering.begin()
            self.zero.setup_buckets()  # The engine does this in a gradient hook, which may never fire.
            if self._recycler is not None:
                self.zero.grads_in_partition = self._recycler.take()
                self.zero.grads_in_partition_offset = 0
        return ()

    def _before_arrival(self, param: Tensor, _: Tensor) -> None:
        """Keeps a nested backward from adding to a gradient that the engine has, and may have reduced."""
        self._put_back()
        if self._ordering and param in self._ordering.sent and not self.zero._coalesce_grad_reduction:
            self._aside = param, param.grad
            param.grad = None

    def _put_back(self) -> Tensor | None:
        """Undoes `_before_arrival`, keeps what has arrived since as a late gradient, and returns its parameter."""
        if self._aside is None:
            return None
        param, sent = self._aside
        self._aside = None
        if (late := param.grad) is not None:
            self.late_gradients[param] = late.add_(self.late_gradients[param]) if param in self.late_gradients else late
        param.grad = sent
        return param

    def _on_arrival(self, param: Tensor, _: int) -> None:
        if self._put_back() is not param and self._ordering and not self.zero._coalesce_grad_reduction:
            self._ordering.add(param)

    def _send(self, param: Tensor) -> None:
        super().include(param)
        self._process(param, self.group_of[param])

    @override
    @runs_unguarded
    def before_token_dispatch(self) -> None:
        if self._ordering and not self.zero._coalesce_grad_reduction:
            self._ordering.pace()

    @override
    def after_backward(self) -> None:
        self._put_back()
        if self._ordering:
            self._ordering.finish()

    @override
    def before_reduction(self, used: Sequence[Tensor], alike: bool) -> None:
        if self._ordering:
            self._ordering.learn(alike)

    @override
    def include(self, param: Tensor) -> None:
        if not self._ordering or param not in self._ordering.sent:
            self._send(param)

    @override
    def take_reduced(self, params: Collection[Tensor]) -> dict[Tensor, Tensor]:
        zero = self.zero
        owned: dict[Tensor, Tensor] = {}
        for group, members in enumerate(zero.params_in_partition):
            owned.update(zip(members, zero.all_grad_tensors[group], strict=True))
            zero.all_grad_tensors[group] = zero.averaged_gradients[group] = None
        zero._coalesce_grad_reduction = True
        return {param: self._own_part(param, owned.get(param)) for param in params}

    def _own_part(self, param: Tensor, gradient: Tensor | None) -> Tensor:
        split = self.shards[param].split
        if gradient is None or split is None:
            return param.new_empty(0)
        return gradient.detach().reshape(-1)[split.in_chunk(ranks.rank())]

    @override
    def follow_edits(self) -> None:
        for param, storage in self._in_flat_buffer.items():
            if param.data_ptr() != storage.data_ptr():  # After `p.data = ...`, which the step would undo.
                param.data = storage.copy_(param.data)
        super().follow_edits()

    @override
    def step(self, state_of: StateOf) -> None:
        self.zero.averaged_gradients.update(enumerate(self._no_gradients))
        super().step(state_of)

    @override
    def after_destroy(self) -> None:
        self._recycler = None
        for param in self.shards:
            drop_attributes(param, reduction.LEFT_ON_PARAMETERS)
            param.data = param.data.clone()  # `torch.save` of a view would write the entire flat buffer.
