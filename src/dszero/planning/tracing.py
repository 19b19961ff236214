"""Measures a step's activation memory on fake tensors, which have shapes but no data."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dszero.config.estimates import Activations


class _Tally(TorchDispatchMode):
    def __init__(self, known: Sequence[Tensor]) -> None:
        super().__init__()
        self.peak = self.peak_with_gradients = self.crossing = 0
        self._now = self._gradients = 0
        self._known = {tensor.untyped_storage() for tensor in known}
        self._alive: dict[int, tuple[weakref.ref[UntypedStorage], int]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default:  # As in `loss.item()`, where any value will do.
            return 0.0 if args[0].is_floating_point() else False if args[0].dtype == torch.bool else 0
        result = (_grouped_product if func.name() == "aten::_grouped_mm" else func)(*args, **(kwargs or {}))
        for leaf in result if isinstance(result, list | tuple) else [result]:
            if isinstance(leaf, Tensor) and (storage := leaf.untyped_storage()) not in self._known:
                self._add(storage)
        return result

    def _add(self, storage: UntypedStorage) -> None:
        if (key := id(storage)) not in self._alive:
            self._alive[key] = weakref.ref(storage, lambda _: self._remove(key)), storage.nbytes()
            self._now += storage.nbytes()
            self.peak = max(self.peak, self._now)
            self.peak_with_gradients = max(self.peak_with_gradients, self._now + self._gradients)

    def _remove(self, key: int) -> None:
        self._now -= self._alive.pop(key, (None, 0))[1]

    def note_gradient(self, param: Tensor) -> None:
        if param.grad is not None and (storage := param.grad.untyped_storage()) not in self._known:
            self._known.add(storage)
            self._remove(id(storage))
            self._gradients += storage.nbytes()

    def note_output(self, block: nn.Module, args: Any, output: Any) -> None:
        self.crossing = max(self.crossing, sum(each.nbytes for each in tree_leaves(output) if isinstance(each, Tensor)))


def _grouped_product(first: Tensor, second: Tensor, offs: Any = None, *_: Any, **__: Any) -> Tensor:
    """Computes the output shape of the experts' `_grouped_mm`. torch's fake kernel accepts only bf16."""
    groups = [] if first.ndim != second.ndim else [len(first if offs is None else offs)]
    return first.new_empty([*groups, first.shape[-2], second.shape[-1]])


def trace(module: nn.Module, blocks: Sequence[nn.Module], step: Callable[[], Tensor]) -> Activations:
    """Measures the activations of `step`, which returns a loss of `module`. The module must have fake tensors."""
    tally = _Tally([*module.parameters(), *module.buffers()])
    with ExitStack() as scope:
        for param in (each for each in module.parameters() if each.requires_grad):
            scope.enter_context(param.register_post_accumulate_grad_hook(tally.note_gradient))
        for block in blocks[:1]:
            scope.enter_context(block.register_forward_hook(tally.note_output))
        with tally:
            loss = step()
            in_forward = tally.peak
            loss.backward()
    module.zero_grad()
    return Activations(tally.peak, tally.peak_with_gradients, tally.crossing, tally.peak - in_forward)
