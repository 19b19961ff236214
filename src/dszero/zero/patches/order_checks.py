"""Holds ZeRO-3's gathers and reductions against those of the other ranks."""

from collections.abc import Callable
from typing import Any

from torch import nn

from dszero.distributed.order import CollectiveOp, CollectiveOrder
from dszero.errors import some

_FORWARD, _BACKWARD, _REDUCING = "uses {}", "runs the backward of {}", "has a gradient for {}"
_ADVICE = (
    "At stage 3, every rank must use the same ones in the same order. Name the module that chooses between them in "
    "deepspeed.zero_optimization.leaf_module, or use stage 2."
)


class Turns:
    def __init__(self, root: nn.Module, gatherer: Any, reducer: Any, is_paused: Callable[[nn.Module], bool]) -> None:
        """`reducer` is the engine's optimizer, if it trains."""
        name_of = {id(param): name for name, param in root.named_parameters()}
        name_of |= {id(module): some(names, 3) for module in root.modules() if (names := _gathers(module, name_of))}
        self.lockstep = CollectiveOrder()
        self._turns = {
            (doing, key): CollectiveOp(doing.format(name), _ADVICE, number)
            for number, (key, name) in enumerate(name_of.items())
            for doing in (_FORWARD, _BACKWARD, _REDUCING)
        }
        self._announce(gatherer, "pre_sub_module_forward_function", _FORWARD, is_paused)
        self._announce(gatherer, "pre_sub_module_backward_function", _BACKWARD, lambda _: False)
        if reducer is not None:
            method = "reduce_ready_partitions_and_remove_grads"
            self._announce(reducer, method, _REDUCING, lambda _: reducer._coalesce_grad_reduction)

    def _announce(self, owner: Any, method: str, doing: str, is_idle: Callable[[Any], bool]) -> None:
        action = getattr(owner, method)

        def run(subject: Any) -> None:
            if not is_idle(subject):
                self.take(subject, doing)
            action(subject)

        setattr(owner, method, run)

    def take(self, subject: object, doing: str = _FORWARD) -> None:
        if turn := self._turns.get((doing, id(subject))):
            self.lockstep.pass_through(turn)


def _gathers(module: nn.Module, name_of: dict[int, str]) -> list[str]:
    return [name_of[id(param)] for param in module.parameters(recurse=bool(vars(module).get("_z3_leaf")))]
