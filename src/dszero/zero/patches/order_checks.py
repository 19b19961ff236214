"""Checks the order of ZeRO-3's all-gathers and reductions across ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from dszero.distributed.order import CollectiveOp, CollectiveOrder
from dszero.errors import some
from dszero.utils.patching import Changes, replaced
from dszero.zero.patches.registry import patch

_FORWARD = "uses {}"
_BACKWARD = "runs the backward of {}"
_REDUCTION = "has a gradient for {}"
_ADVICE = (
    "At stage 3, every rank must use the same ones in the same order. Name the module that chooses between them in "
    "deepspeed.zero_optimization.leaf_module, or use stage 2."
)


class Stage3Ops:
    """Maps each module and parameter to a named collective op, for the order check."""

    def __init__(self, root: nn.Module, order: CollectiveOrder) -> None:
        names = {id(param): name for name, param in root.named_parameters()}
        names |= {id(module): some(own, 3) for module in root.modules() if (own := _gathered_by(module, names))}
        self._order = order
        self._ops = {
            (action, key): CollectiveOp(action.format(name), _ADVICE, number)
            for number, (key, name) in enumerate(names.items())
            for action in (_FORWARD, _BACKWARD, _REDUCTION)
        }

    def check(self, subject: object, action: str = _FORWARD) -> None:
        if op := self._ops.get((action, id(subject))):
            self._order.check(op)


@patch
def checked_collective_order(
    ops: Stage3Ops, gatherer: Any, zero: Any, is_paused: Callable[[nn.Module], bool]
) -> Changes:
    """If the ranks use different modules, stage 3 hangs, or mixes the shards of weights of equal size."""

    def checked(target: Any, method: str, action: str, is_idle: Callable[[Any], bool]) -> AbstractContextManager[None]:
        original = getattr(target, method)

        def run(subject: Any) -> None:
            if not is_idle(subject):
                ops.check(subject, action)
            original(subject)

        return replaced(target, method, run)

    yield checked(gatherer, "pre_sub_module_forward_function", _FORWARD, is_paused)
    yield checked(gatherer, "pre_sub_module_backward_function", _BACKWARD, lambda _: False)
    if zero is not None:
        yield checked(
            zero, "reduce_ready_partitions_and_remove_grads", _REDUCTION, lambda _: zero._coalesce_grad_reduction
        )


def _gathered_by(module: nn.Module, names: dict[int, str]) -> list[str]:
    return [names[id(param)] for param in module.parameters(recurse=bool(vars(module).get("_z3_leaf")))]
