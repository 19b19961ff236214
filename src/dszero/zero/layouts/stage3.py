"""Stage 3: each parameter is dealt out evenly, and is whole only while its module runs."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from dszero.distributed import ranks
from dszero.state.params import guard, zero3
from dszero.zero.layouts.base import Layout, Shard, drop_attributes, leave_loss_scaling_to_us
from dszero.zero.mpu import ModelParallelUnit
from dszero.zero.patches.experts import mark_for_partitioning
from dszero.zero.patches.gathering import Gathering
from dszero.zero.patches.leaf_modules import LeafReduction

_LEFT_ON_MODULES = {
    "_external_params", "_original_parameters", "_z3_leaf", "all_parameters", "applied_pre_backward_ref_cnt",
    "post_bwd_fn", "pre_bwd_fn",
}  # fmt: skip
_ADDED_TO_MODULES = {
    "ds_external_parameters", "ds_grads_remaining", "ds_id", "ds_inflight_param_registry", "ds_model_granularity",
    "ds_recompute_parameters",
}  # fmt: skip
_SET_BY_USERS = {"_external_params", "_z3_leaf", "all_parameters", "ds_external_parameters"}


class Stage3Layout(Layout):
    reuses_gradient_memory = True

    @classmethod
    @override
    def prepare(cls, deepspeed: Any, root: nn.Module, config: dict[str, Any], device: torch.device) -> None:
        for module in root.modules():  # A copy of another engine's module has what that engine put on it.
            drop_attributes(module, (_LEFT_ON_MODULES | _ADDED_TO_MODULES) - _SET_BY_USERS)
        cls.partition(deepspeed, root, config, device)
        if config["zero_optimization"].get("memory_efficient_linear", True):
            deepspeed.zero.Init(
                config_dict_or_path=config, mpu=ModelParallelUnit.of(root)
            )._enable_mem_efficient_linear()

    @staticmethod
    def partition(
        deepspeed: Any,
        module: nn.Module,
        config: dict[str, Any],
        device: torch.device,
        unshard: Callable[[Tensor], None] = lambda _: None,
    ) -> None:
        """One parameter at a time. The engine would first move the whole model to the device."""
        unit, is_offloaded = ModelParallelUnit.of(module), "offload_param" in config["zero_optimization"]
        group = unit and unit.get_data_parallel_group()
        init = deepspeed.zero.Init(config_dict_or_path=config, data_parallel_group=group, mpu=unit)
        param: Any
        for param in module.parameters():
            if not zero3.is_partitioned(param) and param.numel():
                unshard(param)
                guard.unguard(param)
                param.data = param.data.contiguous()
                mark_for_partitioning(param)
                init._convert_to_zero_parameters([param])
            if zero3.is_partitioned(param):
                param.ds_tensor.data = param.ds_tensor.data.to("cpu" if is_offloaded else device, param.dtype)
                param.data = param.data.to(device)
                param.ds_persist, param.ds_is_offloaded = False, is_offloaded  # An earlier engine may have set them.
        zero3.protect(module)

    def __init__(self, engine: Any, params: Sequence[nn.Parameter]) -> None:
        super().__init__(engine, params)
        self.zero = zero = engine.optimizer
        self.gathering = Gathering(engine.module, zero.parameter_offload if params else zero)
        if not engine.is_deepcompile_enabled():  # Its graphs communicate by themselves, and it has its own check.
            self.lockstep = self.gathering.keep_ranks_in_step(zero if params else None)
        if not params:
            return

        self._mend_step()
        self._leaves = None if engine.is_deepcompile_enabled() else LeafReduction(engine.module, zero)
        self._members = dict(zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True))
        self._gradients: dict[Tensor, Tensor] = {}
        for master, weight in zip(zero.fp32_partitioned_groups_flat, zero.fp16_partitioned_groups_flat, strict=True):
            if master.data_ptr() != weight.data_ptr():
                self.copies.append((master.data, weight.data))
            for param in self._members[master]:
                split = zero3.split_of(param)
                own, (_, offset, _) = split.in_partition(ranks.rank()), zero.grad_position[zero.get_param_id(param)]
                self.shards[param] = Shard(split, zero3.shape_of(param), master.data[offset:][own])
                self._gradients[param] = zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition[param.ds_id][
                    own
                ]

    def _mend_step(self) -> None:
        """The gradients are in `p.grad`, so the engine's step has none to fill in, copy, measure or scale."""
        zero = self.zero
        leave_loss_scaling_to_us(zero)
        for name in (
            "_fill_missing_grad_partitions",
            "_prepare_fp32_grad_for_sub_group",
            "check_overflow",
            "unscale_and_clip_grads",
        ):
            setattr(zero, name, lambda *_: None)
        zero._get_norm_groups = lambda: [torch.zeros((), device="cpu")]
        zero._coalesce_grad_reduction = True  # As in the flat layout.
        zero.unregister_grad_acc_post_hooks()

    @override
    def members(self, stepped: Sequence[Tensor]) -> Sequence[Tensor]:
        return [param for master in stepped for param in self._members[master]]

    @override
    def before_backward(self, held: dict[Tensor, Tensor]) -> Collection[Tensor]:
        self.zero.clear_backward_seen_flag()
        self.gathering.before_backward()
        self.zero._coalesce_grad_reduction = False
        in_place = {p for p, grad in held.items() if grad.numel() and grad.data_ptr() == self._gradients[p].data_ptr()}
        # The engine adds to the buffers of these parameters, and overwrites the others'.
        self.zero._offload_boundary_param_ids = {vars(param)["ds_id"] for param in in_place}
        return in_place

    @override
    def has_gradient(self, param: Tensor) -> bool:
        """What an unused weight of a leaf module has are zeros, which wait in a bucket."""
        return super().has_gradient(param) and not (self._leaves and param in self._leaves.sent)

    @override
    def after_backward(self) -> None:
        self.gathering.end_step()

    @override
    def include(self, param: Tensor) -> None:
        """Outside leaf modules, the ranks have kept in step."""
        if self._leaves:
            self._leaves.include(param)

    @override
    def take_reduced(self, params: Collection[Tensor]) -> dict[Tensor, Tensor]:
        self.zero._coalesce_grad_reduction = True
        self.gathering.after_backward()
        if self._leaves:
            self._leaves.end_backward(self.gathering.graph_is_kept)
        return {param: self._gradients[param] for param in params}

    @override
    def follow_edits(self) -> None:
        for param in self._partitioned():
            zero3.keep_edits(param)
        super().follow_edits()

    @override
    def keep_for_backward(self, param: Tensor) -> None:
        self.gathering.pin(param)

    @override
    def after_evaluation_step(self) -> None:
        self.gathering.end_step()
        self.gathering.settle()

    @override
    def without_gathering(self, module: nn.Module) -> AbstractContextManager[None]:
        return self.gathering.paused(module)

    @override
    def before_destroy(self, healthy: bool) -> None:
        for param in self._partitioned():
            if healthy:
                zero3.gathered_copy(param)  # Waits for a prefetch that is still in flight.
                zero3.keep_edits(param)
            param.ds_active_sub_modules.clear()
            param.data, param.ds_status = param.new_empty(0), type(param.ds_status).NOT_AVAILABLE

    def _partitioned(self) -> list[Any]:
        """The user may have added parameters since the engine started."""
        return list(filter(zero3.is_partitioned, self.engine.module.parameters()))

    @override
    def after_destroy(self) -> None:
        from deepspeed.runtime.zero import linear, parameter_offload, partition_parameters

        self.gathering.remove()
        modules = set(self.engine.module.modules())
        for module in modules:
            module._parameters = dict(dict.items(module._parameters))
            drop_attributes(module, _LEFT_ON_MODULES | _ADDED_TO_MODULES)
        for param in self._partitioned():
            drop_attributes(param, {"_z3_optimizer", "ds_on_use", "ds_prefetches", "ds_z3_leaf_module"})
        stack = parameter_offload.FWD_MODULE_STACK  # An exception in a forward leaves its modules here.
        stack[:] = [module for module in stack if module not in modules]
        if torch.nn.functional.linear is linear.zero3_linear_wrap and not stack:
            torch.nn.functional.linear = partition_parameters.InsertPostInitMethodToModuleSubClasses.linear_bk
