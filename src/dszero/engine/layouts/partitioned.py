"""Stage 3: each parameter is dealt out evenly, and is whole only while its module runs."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from dszero.engine import partition, ranks
from dszero.engine.layouts.base import Layout, Shard, drop_attributes, leave_loss_scaling_to_us
from dszero.engine.split import Split

_LEFT_ON_MODULES = {
    "_external_params", "_original_parameters", "_z3_leaf", "all_parameters", "applied_pre_backward_ref_cnt",
    "post_bwd_fn", "pre_bwd_fn",
}  # fmt: skip
_ADDED_TO_MODULES = {
    "ds_external_parameters", "ds_grads_remaining", "ds_id", "ds_inflight_param_registry", "ds_model_granularity",
    "ds_recompute_parameters",
}  # fmt: skip
_PINNED = -2
"""Stands among the ids of the modules that use a parameter."""


class Partitioned(Layout):
    partitions_weights = True
    reduces_in_backward = True

    @classmethod
    @override
    def prepare(cls, deepspeed: Any, root: nn.Module, config: dict[str, Any], device: torch.device) -> None:
        # The engine would first move the whole model to the device. This moves one parameter at a time.
        deepspeed.zero.Init(module=root, config_dict_or_path=config)
        for param in root.parameters():
            param.ds_tensor.data = param.ds_tensor.data.to(device, param.dtype)  # type: ignore[attr-defined]
            param.data = param.data.to(device)
        partition.protect(root)

    def __init__(self, engine: Any, params: Sequence[nn.Parameter]) -> None:
        super().__init__(engine, params)
        self.zero = zero = engine.optimizer
        self.gatherer = zero.parameter_offload if params else zero
        self._paused: list[set[nn.Module]] = []
        self._pinned: set[Any] = set()
        self._graph_is_kept = False
        self._mend_gathering()
        self._mend_repeated_backward()
        self._handles = [handle for module in (engine.module, *engine.module.children()) for handle in _box(module)]
        for param in engine.module.parameters():
            param.ds_prefetches = engine.module.ds_inflight_param_registry
        if not params:
            return

        self._mend_step()
        self._members = dict(zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True))
        self._gradients: dict[Tensor, Tensor] = {}
        for master, weight in zip(zero.fp32_partitioned_groups_flat, zero.fp16_partitioned_groups_flat, strict=True):
            if master.dtype != weight.dtype:
                self.copies.append((master.data, weight.data))
            for param in self._members[master]:
                split = Split.even(param.ds_numel, ranks.world_size())
                own, (_, offset, _) = split.within_part(ranks.rank()), zero.grad_position[zero.get_param_id(param)]
                self.shards[param] = Shard(split, param.ds_shape, master.data[offset:][own])
                self._gradients[param] = zero._get_fp32_grad_state_partition(param, False)[0][own]

    def _mend_gathering(self) -> None:
        from deepspeed.runtime.zero import parameter_offload

        def mended(action: Callable[[nn.Module], None], if_paused: Callable[[nn.Module], Any]) -> Callable[..., None]:
            def run(module: nn.Module) -> None:
                if any(module in modules for modules in self._paused):
                    if_paused(module)
                    return
                # Weights that were gathered under inference mode and kept could not train afterwards.
                with torch.inference_mode(False):
                    action(module)

            return run

        gatherer, stack = self.gatherer, parameter_offload.FWD_MODULE_STACK
        gatherer.pre_sub_module_forward_function = mended(gatherer.pre_sub_module_forward_function, stack.append)
        gatherer.post_sub_module_forward_function = mended(gatherer.post_sub_module_forward_function, lambda _: None)

    def _mend_repeated_backward(self) -> None:
        """The engine gathers for one backward a forward, so weights stay whole if a backward keeps its graph."""
        from deepspeed.runtime.zero.partitioned_param_coordinator import iter_params

        gather = self.gatherer.pre_sub_module_backward_function

        def gather_and_pin(module: nn.Module) -> None:
            gather(module)
            self._graph_is_kept = torch._C._autograd._get_current_graph_task_keep_graph()
            for param in iter_params(module, vars(module).get("_z3_leaf", False)) if self._graph_is_kept else ():
                param.ds_active_sub_modules.add(_PINNED)
                self._pinned.add(param)

        self.gatherer.pre_sub_module_backward_function = gather_and_pin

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
        self._graph_is_kept = False
        self.zero._coalesce_grad_reduction = False
        in_place = {p for p, grad in held.items() if grad.numel() and grad.data_ptr() == self._gradients[p].data_ptr()}
        # The engine adds to the buffers of these parameters, and overwrites the others'.
        self.zero._offload_boundary_param_ids = {vars(param)["ds_id"] for param in in_place}
        return in_place

    @override
    def reduces_in_any_order(self, param: Tensor) -> bool:
        return "ds_z3_leaf_module" in vars(param)

    @override
    def include(self, param: Tensor) -> None:
        """Only a leaf module's parameter gets here, and the engine has reduced zeros for it."""

    @override
    def take_reduced(self, params: Collection[Tensor]) -> dict[Tensor, Tensor]:
        self.zero._coalesce_grad_reduction = True
        while self._pinned and not self._graph_is_kept:
            partition.release(self._pinned.pop(), _PINNED)
        return {param: self._gradients[param] for param in params}

    @override
    def follow_edits(self) -> None:
        for param in self.gatherer.persistent_parameters:
            partition.slices(param)
        super().follow_edits()

    @override
    @contextmanager
    def without_gathering(self, module: nn.Module) -> Iterator[None]:
        self._paused.append(set(module.modules()))
        try:
            yield
        finally:
            self._paused.pop()

    @override
    def before_destroy(self, healthy: bool) -> None:
        for param in self.engine.module.parameters():
            if healthy:
                partition.gathered_copy(param)  # Waits for a prefetch that is still in flight.
                partition.slices(param)  # Keeps an edit of a small weight.
            param.ds_active_sub_modules.clear()
            param.data, param.ds_status = param.new_empty(0), type(param.ds_status).NOT_AVAILABLE

    @override
    def after_destroy(self) -> None:
        from deepspeed.runtime.zero import linear, parameter_offload, partition_parameters

        for handle in self._handles:
            handle.remove()
        modules = set(self.engine.module.modules())
        for module in modules:
            module._parameters = dict(OrderedDict.items(module._parameters))
            drop_attributes(module, _LEFT_ON_MODULES | _ADDED_TO_MODULES)
        for param in self.engine.module.parameters():
            drop_attributes(param, {"_z3_optimizer", "ds_prefetches", "ds_z3_leaf_module"})
        stack = parameter_offload.FWD_MODULE_STACK  # An exception in a forward leaves its modules here.
        stack[:] = [module for module in stack if module not in modules]
        if torch.nn.functional.linear is linear.zero3_linear_wrap and not stack:
            torch.nn.functional.linear = partition_parameters.InsertPostInitMethodToModuleSubClasses.linear_bk


@dataclass
class _Boxed:
    value: Any


def _box(module: nn.Module) -> list[Any]:
    """The engine's hook calls `vars` on an output of a type it does not know, which a step's number or array lacks."""

    def wrap(_: nn.Module, __: Any, output: Any) -> Any:
        known = output is None or isinstance(output, Tensor | dict | list | tuple) or hasattr(output, "__dict__")
        return None if known else [_Boxed(output)]

    def unwrap(_: nn.Module, __: Any, output: Any) -> Any:
        return output[0].value if type(output) is list and output and isinstance(output[0], _Boxed) else None

    wrapping = module.register_forward_hook(wrap)
    for key in list(module._forward_hooks)[-3:-1]:  # The engine's two hooks go between ours.
        module._forward_hooks.move_to_end(key)  # type: ignore[attr-defined]
    return [wrapping, module.register_forward_hook(unwrap)]
