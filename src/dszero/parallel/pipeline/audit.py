"""Detects an auxiliary loss that a layer outputs as a side effect, which the last stage would silently drop."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from dszero.errors import PipelineError
from dszero.parallel.pipeline.calls import Call
from dszero.parallel.pipeline.placeholder import Outline

_MODULES_OWN = set(vars(nn.Module()))


class Audit(TorchFunctionMode):
    """Records the differentiable scalars of one micro-batch's layers. It is slow, so only some batches are audited."""

    def __init__(self) -> None:
        super().__init__()
        self._scalars: list[tuple[weakref.ref[Tensor], str]] = []
        self._followed: list[Any] = []
        """`grad_fn`s of the values that later stages get placeholders for. Those detect any use by themselves."""
        self._layer = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if _is_differentiable(result) and result.numel() == 1:
            self._scalars.append((weakref.ref(result), self._layer))
        return result

    @contextmanager
    def recording(self, layer: nn.Module, call: Call) -> Iterator[None]:
        self._layer = call.name
        with uncompiled(), self:
            yield
        for name, part in layer.named_modules(prefix=call.name):
            for attribute, value in vars(part).items():
                if attribute not in _MODULES_OWN and _is_differentiable(value):
                    call.attributes.append((name, attribute, Outline.of(value)))
                    self.note_result(value)

    def note_result(self, result: Any) -> None:
        self._followed += [leaf.grad_fn for leaf in tree_leaves(result) if _is_differentiable(leaf)]

    def require_nothing_left_behind(self, crossing: list[Tensor]) -> None:
        used = _ancestors([*self._followed, *(tensor.grad_fn for tensor in crossing)])
        for reference, layer in self._scalars:
            if (scalar := reference()) is not None and scalar.grad_fn not in used:
                raise PipelineError(
                    f"{layer} keeps a scalar with a gradient, such as an auxiliary loss, that the pipeline's last "
                    "stage would not get. Pass it from layer to layer in a tuple, or detach it if it is no loss."
                )


def uncompiled() -> AbstractContextManager[Any]:
    """Dynamo would compile a mode's `__torch_function__` for one op, and then run that graph for others."""
    return torch.compiler.set_stance("force_eager")


def _is_differentiable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None


def _ancestors(nodes: Iterable[Any]) -> set[Any]:
    found = set()
    waiting = list(nodes)
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return found
