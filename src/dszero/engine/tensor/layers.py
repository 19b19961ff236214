"""The forward of a divided layer, on the operators of DeepSpeed's AutoTP.

AutoTP would put layers and parameters of its own in their place, which the user's optimizer and hooks do not know.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.module import _has_any_global_hook

from dszero.engine import divided
from dszero.engine.gradients import once_differentiable
from dszero.engine.patching import is_kept_from_copies, keep_from_copies, method_wrapped
from dszero.engine.tensor.plan import COLUMN, HEAD, ROW, SHARED, Plan


@contextmanager
def running_divided(plan: Plan) -> Iterator[None]:
    group = plan.mesh.within_replica()
    inputs = _Inputs(group)
    with ExitStack() as scope:
        for layer, style in plan.styles.items():
            if style != SHARED:
                forward = _Forward(layer, style, group, inputs)
                scope.enter_context(method_wrapped(layer, "forward", torch.compiler.disable(forward.run)))
            if style == COLUMN:
                handle = layer.register_forward_pre_hook(torch.compiler.disable(forward.share_input))
                keep_from_copies([scope.enter_context(handle)])
            for param in layer.parameters() if style == SHARED else ():
                was_trained, param.requires_grad = param.requires_grad, True  # It may be unfrozen later.
                scope.enter_context(param.register_hook(functools.partial(_summed, group)))
                param.requires_grad = was_trained
        yield


def _summed(group: dist.ProcessGroup, gradient: Tensor) -> Tensor:
    """A weight between a column and a row layer has seen only this rank's heads."""
    dist.all_reduce(total := gradient.clone().contiguous(), group=group)
    return total


class _Inputs:
    """The ranks sum the gradient of a column layer's input. Layers with one input, such as those for queries, keys and
    values, need that only once."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        from deepspeed.module_inject.layers import ColumnParallel

        self._apply = functools.partial(ColumnParallel.apply, group)
        self.latest: tuple[Tensor, int, Tensor] | None = None

    def summing(self, input: Tensor) -> Tensor:
        return self._apply(input.contiguous())  # Its backward would lose the sum of a gradient that is not contiguous.

    def summing_once(self, input: Tensor) -> Tensor:
        if self.latest is None or self.latest[0] is not input or self.latest[1] != input._version:
            self.latest = input, input._version, self.summing(input)
        return self.latest[2]


class _Forward:
    def __init__(self, layer: Any, style: str, group: dist.ProcessGroup, inputs: _Inputs) -> None:
        from deepspeed.module_inject.layers import GatherFromTensorParallelRegion, RowParallel

        self._layer, self._style, self._group, self._inputs = layer, style, group, inputs
        self._sum, self._join = RowParallel.apply, GatherFromTensorParallelRegion.apply
        self._has_shared_input = False

    def share_input(self, layer: Any, args: tuple[Any, ...]) -> tuple[Tensor] | None:
        """As a hook, since stage 3's give each layer a tensor of its own. A user's hook must get the true input."""
        hooks = [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values(), *layer._backward_hooks.values()]
        is_watched = _has_any_global_hook() or not all(map(is_kept_from_copies, hooks))
        has_gradient = len(args) == 1 and torch.is_grad_enabled() and args[0].requires_grad
        self._has_shared_input = has_gradient and not is_watched and not divided.is_held(layer.weight)
        return (self._inputs.summing_once(args[0]),) if self._has_shared_input else None

    def run(self, plain: Callable[[Tensor], Tensor], /, input: Tensor) -> Tensor:
        weight, bias = self._layer.weight, self._layer.bias
        if divided.is_held(weight):
            return plain(input)
        in_pieces = self._as_row if self._style == ROW else self._as_column
        return once_differentiable(in_pieces(input, weight, bias), "parallel.tensor")

    def _as_column(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        is_shared, self._has_shared_input = self._has_shared_input, False
        output = F.linear(input if is_shared else self._inputs.summing(input), weight, bias)
        sizes = [output.shape[-1]] * self._group.size()
        return self._join(self._group, output, sizes) if self._style == HEAD else output

    def _as_row(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self._inputs.latest = None  # It would keep an activation alive.
        # The operator returns a view, which the user's next line could not change in place.
        output = self._sum(self._group, F.linear(input, weight), False)
        return output.clone() if bias is None else output + bias.to(output.dtype)
