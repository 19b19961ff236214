"""Implements the forward of tensor-parallel linear layers with the autograd functions of DeepSpeed's AutoTP.
AutoTP itself replaces the layers and parameters with its own, which the user's optimizer and hooks do not know.
torch's `parallelize_module` also replaces the parameters, with DTensors that DeepSpeed's ZeRO cannot flatten.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from dszero.parallel.tensor.plan import COLUMN, HEAD, ROW, SHARED, TensorPlan
from dszero.state.gradients import once_differentiable
from dszero.state.params import model_parallel
from dszero.state.unguarded import unguarded
from dszero.utils.patching import OwnHook, method_wrapped


@contextmanager
def sharded_forwards(plan: TensorPlan) -> Iterator[None]:
    group = plan.dims.group("tp")
    inputs = _Inputs(group)
    with ExitStack() as scope:
        for layer, style in plan.styles.items():
            if style != SHARED:
                forward = _Forward(layer, style, group, inputs)
                scope.enter_context(method_wrapped(layer, "forward", torch.compiler.disable(forward.run)))
            if style == COLUMN:
                scope.enter_context(layer.register_forward_pre_hook(OwnHook(torch.compiler.disable(forward.share))))
            for param in layer.parameters() if style == SHARED else ():
                was_trained = param.requires_grad
                param.requires_grad = True  # Hooks need this, and a frozen weight may be unfrozen later.
                scope.enter_context(param.register_hook(functools.partial(_summed, group)))
                param.requires_grad = was_trained
        yield


def _summed(group: dist.ProcessGroup, gradient: Tensor) -> Tensor:
    """All-reduces the gradient of a weight between a column and a row layer, which saw only this rank's heads."""
    dist.all_reduce(total := gradient.clone().contiguous(), group=group)
    return total


class _Inputs:
    """All-reduces the gradient of a column layer's input. Layers that share an input, such as the query, key and value
    projections, share one all-reduce."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        from deepspeed.module_inject.layers import ColumnParallel

        self._apply = functools.partial(ColumnParallel.apply, group)
        self._ranks = group.size()
        self.latest: tuple[Tensor, int, Tensor] | None = None

    def summing(self, input: Tensor) -> Tensor:
        return self._apply(input.contiguous())  # ColumnParallel loses the all-reduce of a non-contiguous gradient.

    def shared(self, input: Tensor) -> Tensor:
        """Returns the input with its gradient averaged, which is also right for user hooks that use it on all ranks."""
        if self.latest is None or self.latest[0] is not input or self.latest[1] != input._version:
            self.latest = input, input._version, self.summing(_scaling_gradient(input, 1 / self._ranks))
        return self.latest[2]


def _scaling_gradient(tensor: Tensor, factor: float) -> Tensor:
    if (view := tensor.view_as(tensor)).requires_grad:
        view.register_hook(lambda gradient: gradient * factor)
    return view


class _Forward:
    def __init__(self, layer: Any, style: str, group: dist.ProcessGroup, inputs: _Inputs) -> None:
        from deepspeed.module_inject.layers import GatherFromTensorParallelRegion, RowParallel

        self._layer = layer
        self._style = style
        self._group = group
        self._inputs = inputs
        self._sum = RowParallel.apply
        self._join = GatherFromTensorParallelRegion.apply
        self._shared: Tensor | None = None

    def share(self, layer: Any, args: tuple[Any, ...]) -> tuple[Tensor] | None:
        """This pre-hook runs before ZeRO-3's. It must not depend on user hooks, which may exist on one rank only."""
        is_due = (
            len(args) == 1
            and torch.is_grad_enabled()
            and args[0].requires_grad
            and not model_parallel.is_gathered(layer.weight)
        )
        self._shared = self._inputs.shared(args[0]) if is_due else None
        return None if self._shared is None else (self._shared,)

    def run(self, plain: Callable[[Tensor], Tensor], /, input: Tensor) -> Tensor:
        weight = self._layer.weight
        bias = self._layer.bias
        if model_parallel.is_gathered(weight):
            return plain(input)
        run = self._as_row if self._style == ROW else self._as_column
        with unguarded():
            output = run(input, weight, bias)
        return once_differentiable(output, "parallel.tensor")

    def _as_column(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        shared = self._shared
        self._shared = None
        size = self._group.size()
        # A later hook may have replaced the input, using weights that need the full gradient.
        is_shared = shared is not None and shared.data_ptr() == input.data_ptr()
        output = F.linear(_scaling_gradient(input, size) if is_shared else self._inputs.summing(input), weight, bias)
        sizes = [output.shape[-1]] * size
        return self._join(self._group, output, sizes) if self._style == HEAD else output

    def _as_row(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self._inputs.latest = None  # It would keep an activation alive.
        # RowParallel returns a view, which user code could not modify in place.
        output = self._sum(self._group, F.linear(input, weight), False)
        return output.clone() if bias is None else output + bias.to(output.dtype)
