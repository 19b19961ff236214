"""Mends when ZeRO-3 makes a weight whole, and when it lets go of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from dszero.distributed.order import CollectiveOrder
from dszero.state.params import functorch, zero3
from dszero.utils.patching import keep_from_copies
from dszero.zero.patches.order_checks import Turns

_PINNED = -1
"""Stands among the ids of the modules that use a parameter."""


class Gathering:
    def __init__(self, root: nn.Module, gatherer: Any) -> None:
        self._root, self._gatherer = root, gatherer
        self._paused: list[set[nn.Module]] = []
        self._pinned: dict[Any, None] = {}
        self.graph_is_kept = self._has_functional_graph = False
        self._turns: Turns | None = None
        self._mend_forward()
        self._mend_repeated_backward()
        self._order_gathers_after_releases()
        for module in root.modules():
            _skip_backward_hooks_if_functional(module)
        self._handles = [handle for module in root.modules() for handle in self._mend_outputs(module)]
        self._handles.append(root.register_forward_pre_hook(lambda *_: self._await_writes(), prepend=True))
        keep_from_copies([*self._handles, *gatherer.forward_hooks, *gatherer.backward_hooks])
        for param in root.parameters():
            vars(param).update(ds_prefetches=root.ds_inflight_param_registry, ds_on_use=self._on_use)

    def keep_ranks_in_step(self, reducer: Any) -> CollectiveOrder:
        self._turns = Turns(self._root.get_submodule("module"), self._gatherer, reducer, self.is_paused)
        return self._turns.lockstep

    def end_step(self) -> None:
        if self._turns and not self._paused:
            self._turns.lockstep.end_step()

    def _mend_forward(self) -> None:
        from deepspeed.runtime.zero import parameter_offload

        def mended(action: Callable[[nn.Module], None], if_paused: Callable[[nn.Module], Any]) -> Callable[..., None]:
            def run(module: nn.Module) -> None:
                if self.is_paused(module):
                    if_paused(module)
                    return
                if _is_functional(module):
                    self._has_functional_graph = True
                    for param in filter(zero3.is_partitioned, _weights_of(module)):
                        self._keep_whole(param)
                    if_paused(module)
                    return
                if not self._is_in_step and torch._C._current_graph_task_id() < 0:
                    self._await_writes()  # A hook calls the model, perhaps with weights that it has just swapped in.
                # Weights that were gathered under inference mode and kept could not train afterwards.
                with torch.inference_mode(False):
                    action(module)

            return torch.compiler.disable(run)  # Dynamo cannot copy a piece whose gradient has the whole shape.

        gatherer, stack = self._gatherer, parameter_offload.FWD_MODULE_STACK
        gatherer.pre_sub_module_forward_function = mended(gatherer.pre_sub_module_forward_function, stack.append)
        gatherer.post_sub_module_forward_function = mended(gatherer.post_sub_module_forward_function, lambda _: None)

    def _mend_repeated_backward(self) -> None:
        """The engine gathers for one backward a forward, so weights stay whole if a backward keeps its graph."""
        gather, coordinator = self._gatherer.pre_sub_module_backward_function, self._gatherer.get_param_coordinator()
        release = self._gatherer.post_sub_module_backward_function

        def gather_and_pin(module: nn.Module) -> None:
            gather(module)
            self.graph_is_kept = torch._C._autograd._get_current_graph_task_keep_graph()
            if self.graph_is_kept:
                self._pin_weights_of(module)

        def release_if_gathered(module: nn.Module) -> None:
            # An earlier backward, to some `inputs` only, may have gathered for the module and stopped inside it.
            if not self._pinned or coordinator._PartitionedParameterCoordinator__active_backward_submodules:
                release(module)

        self._gatherer.pre_sub_module_backward_function = gather_and_pin
        self._gatherer.post_sub_module_backward_function = release_if_gathered

    def _mend_outputs(self, module: nn.Module) -> list[Any]:
        """The engine finds a module's backward by the tensors in its output, and calls `vars` on any other value."""
        if "ds_id" not in vars(module):  # It lies inside a leaf module, and has no hooks.
            return []

        def wrap(_: nn.Module, __: Any, output: Any) -> Any:
            if output is None or isinstance(output, Tensor):
                return None
            is_plain = all(leaf is None or isinstance(leaf, Tensor | Number | str) for leaf in tree_leaves(output))
            if not is_plain and torch.is_grad_enabled():  # Such as a distribution, which hides its tensors.
                self._pin_weights_of(module)
            return None if isinstance(output, dict | list | tuple) or hasattr(output, "__dict__") else [_Boxed(output)]

        def unwrap(_: nn.Module, __: Any, output: Any) -> Any:
            return output[0].value if type(output) is list and output and isinstance(output[0], _Boxed) else None

        wrapping = module.register_forward_hook(wrap)
        for key in list(module._forward_hooks)[-3:-1]:  # The engine's two hooks go between ours.
            module._forward_hooks.move_to_end(key)  # type: ignore[attr-defined]
        return [wrapping, module.register_forward_hook(unwrap)]

    def _on_use(self, param: Any) -> Tensor | None:
        """Inside a step, gather a weight that the user's code reaches past its module, as through `parameters()`."""
        if self._paused or not self._is_in_step:
            return None
        self._keep_whole(param)
        return param

    def _keep_whole(self, param: Any) -> None:
        with functorch.suspended():
            if self._turns:
                self._turns.take(param)
            self._await_writes()
            zero3.all_gather(param, _PINNED)
        self.pin(param)

    def _pin_weights_of(self, module: nn.Module) -> None:
        for param in filter(zero3.is_partitioned, _weights_of(module)):
            self.pin(param)

    def pin(self, param: Any) -> None:
        """Keep the engine from freeing a whole weight before the end of the next ordinary backward."""
        param.ds_active_sub_modules.add(_PINNED)
        self._pinned[param] = None

    def _await_writes(self) -> None:
        """The engine gathers on a stream of its own, which would not wait for an edit of the slices."""
        if (stream := self._gatherer._DeepSpeedZeRoOffload__allgather_stream) is not None:
            stream.wait_stream(torch.cuda.current_stream())

    def _order_gathers_after_releases(self) -> None:
        """A release writes the shard. Waiting for that write alone lets prefetches overlap with the computation."""
        stream, coordinator = (
            self._gatherer._DeepSpeedZeRoOffload__allgather_stream,
            self._gatherer.get_param_coordinator(),
        )
        if stream is None:
            return
        gather = coordinator._PartitionedParameterCoordinator__all_gather_params

        def gather_after_writes(params: Any, forward: bool) -> None:
            for event in filter(None, (vars(param).pop("ds_kept", None) for param in params)):
                stream.wait_event(event)
            gather(params, forward)

        coordinator._PartitionedParameterCoordinator__all_gather_params = gather_after_writes

    def before_backward(self) -> None:
        self.graph_is_kept = False
        self._await_writes()

    def after_backward(self) -> None:
        # In a manual step, a later backward may be the one that passes through `torch.func`.
        if not (self.graph_is_kept or (self._has_functional_graph and self._is_in_step)):
            self._unpin()

    @property
    def _is_in_step(self) -> bool:
        return self._root._parameters._in_forward  # type: ignore[attr-defined]

    def settle(self) -> None:
        """Free what the engine has kept for a backward that will not come."""
        self._unpin()
        for param in filter(zero3.is_partitioned, self._root.parameters()):
            zero3.drop_unused_copy(param)

    def _unpin(self) -> None:
        self._has_functional_graph = False
        while self._pinned:
            zero3.release(self._pinned.popitem()[0], _PINNED)

    def is_paused(self, module: nn.Module) -> bool:
        return any(module in modules for modules in self._paused)

    @contextmanager
    def paused(self, module: nn.Module) -> Iterator[None]:
        self._paused.append(set(module.modules()))
        try:
            yield
        finally:
            self._paused.pop()

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()


def _weights_of(module: nn.Module) -> Iterator[Tensor]:
    from deepspeed.runtime.zero.partitioned_param_coordinator import iter_params

    return iter_params(module, vars(module).get("_z3_leaf", False))


def _is_functional(module: nn.Module) -> bool:
    """Whether the module runs under `torch.func`, or with other tensors in the place of its weights.

    The engine can follow neither, so the weights stay whole until the backward.
    """
    owners = module.modules() if vars(module).get("_z3_leaf") else [module]
    return functorch.are_active() or any(
        param is not None and not (zero3.is_partitioned(param) and param is _own_weight(owner, name, param))
        for owner in owners
        for name, param in owner._parameters.items()
    )


def _own_weight(module: nn.Module, name: str, default: Any) -> Any:
    """The engine has copied the dict of parameters, and kept the one that the module had."""
    return vars(module).get("_original_parameters", {}).get(name, default)


def _skip_backward_hooks_if_functional(module: nn.Module) -> None:
    def optional(function: Any) -> type:
        def apply(tensor: Tensor) -> Tensor:
            return tensor if _is_functional(module) else function.apply(tensor)

        return type(function.__name__, (), {"apply": staticmethod(torch.compiler.disable(apply))})

    for name in vars(module).keys() & {"pre_bwd_fn", "post_bwd_fn"}:
        vars(module)[name] = optional(vars(module)[name])


@dataclass
class _Boxed:
    value: Any
