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

from dszero.engine import divided
from dszero.engine.gradients import once_differentiable
from dszero.engine.patching import method_wrapped
from dszero.engine.tensor.plan import HEAD, ROW, SHARED, Plan


@contextmanager
def running_divided(plan: Plan) -> Iterator[None]:
    group = plan.mesh.within_replica()
    with ExitStack() as scope:
        for layer, style in plan.styles.items():
            if style != SHARED:
                forward = torch.compiler.disable(_Forward(layer, style, group).run)
                scope.enter_context(method_wrapped(layer, "forward", forward))
            for param in layer.parameters() if style == SHARED else ():
                was_trained, param.requires_grad = param.requires_grad, True  # It may be unfrozen later.
                scope.enter_context(param.register_hook(functools.partial(_summed, group)))
                param.requires_grad = was_trained
        yield


def _summed(group: dist.ProcessGroup, gradient: Tensor) -> Tensor:
    """A weight between a column and a row layer has seen only this rank's heads."""
    dist.all_reduce(total := gradient.clone().contiguous(), group=group)
    return total


class _Forward:
    def __init__(self, layer: Any, style: str, group: dist.ProcessGroup) -> None:
        from deepspeed.module_inject.layers import ColumnParallel, GatherFromTensorParallelRegion, RowParallel

        self._layer, self._is_row, self._group = layer, style == ROW, group
        self._operator = RowParallel if self._is_row else ColumnParallel
        self._join = GatherFromTensorParallelRegion if style == HEAD else None

    def run(self, plain: Callable[[Tensor], Tensor], /, input: Tensor) -> Tensor:
        weight, bias = self._layer.weight, self._layer.bias
        if divided.is_held(weight):
            return plain(input)
        return once_differentiable(self._in_pieces(input, weight, bias), "parallel.tensor")

    def _in_pieces(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self._is_row:  # Its backward would lose the sum of a gradient that is not contiguous.
            output = F.linear(self._operator.apply(self._group, input.contiguous()), weight, bias)
            sizes = [output.shape[-1]] * self._group.size()
            return self._join.apply(self._group, output, sizes) if self._join else output
        # The operator returns a view, which the user's next line could not change in place.
        output = self._operator.apply(self._group, F.linear(input, weight), False)
        return output.clone() if bias is None else output + bias.to(output.dtype)
