"""What every storage layout tells about itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from dszero.distributed.order import CollectiveOrder
from dszero.state.masters import MasterShard, merge_edits
from dszero.state.optimizer_state import State

_PART = 2**22
StateOf = Callable[[Tensor], State]
"""The optimizer's state for a parameter."""


class Layout(ABC):
    """Finds this rank's slices in a running engine.

    The engine reduces gradients and spreads new weights. Between the two, the reduced slices are in `p.grad`, where
    they follow torch's rules for zeroing, accumulating and clipping. So a layout takes them from the engine after
    each backward, and has the engine's step run without any.
    """

    reuses_gradient_memory: bool = False
    can_defer: bool = False
    """Whether gradients can stay local and unreduced until a later backward."""
    overwrites_gradients: bool = False
    """Whether each backward overwrites the memory of the earlier gradients, without adding to it."""

    def __init__(self, engine: Any, params: Sequence[nn.Parameter]) -> None:
        self.engine = engine
        self.patches = ExitStack()
        self.shards: dict[Tensor, MasterShard] = {}
        self.copies: list[tuple[Tensor, Tensor]] = []
        """Each fp32 master that has storage of its own, with the half-precision weights that are made from it."""

    def check_order(self, order: CollectiveOrder) -> None:  # noqa: B027
        """A layout that communicates inside a step reports each of its collectives to `order`."""

    @abstractmethod
    def members(self, stepped: Sequence[Tensor]) -> Sequence[Tensor]:
        """The parameters that live in the tensors which the engine hands to its optimizer."""

    def before_backward(self, held: dict[Tensor, Tensor]) -> Collection[Tensor]:
        """Given the gradients that exist, return the parameters whose gradient the engine will add to in place."""
        return ()

    def before_exchange(self) -> None:  # noqa: B027
        """In a backward, all ranks are about to exchange the tokens of some experts."""

    def has_gradient(self, param: Tensor) -> bool:
        """After a backward, in which none arrived: whether the parameter has one from an earlier one."""
        return param.grad is not None

    def after_backward(self) -> None:  # noqa: B027
        """Before the ranks tell each other which parameters they used."""

    def before_reduction(self, used: Sequence[Tensor], alike: bool) -> None:  # noqa: B027
        """`used` have a gradient on any rank. `alike` says whether all ranks got the same ones in the same order."""

    def include(self, param: Tensor) -> None:
        """Have a parameter that is `used` join the reduction, though this rank may have no gradient for it."""
        if param.grad is None:
            param.grad = torch.zeros_like(param)

    @abstractmethod
    def take_reduced(self, params: Collection[Tensor]) -> dict[Tensor, Tensor]:
        """This rank's share of the gradients that the engine has just reduced."""

    def follow_edits(self) -> None:
        """Bring the user's edits of the weights into the masters."""
        for own, edited in self._parts_that_may_be_edited():
            # On a device, asking would wait for it. On the host it takes a fraction of the time of a merge.
            if not (own.is_cpu and edited.is_cpu and _has_same_bits(own.to(edited.dtype), edited)):
                merge_edits(own, edited.to(own.device), out=own)

    def _parts_that_may_be_edited(self) -> list[tuple[Tensor, Tensor]]:
        """Of `copies`. In parts, since the comparison takes as much memory again."""
        return [
            pair
            for master, weight in self.copies
            for pair in (
                zip(master.split(_PART), weight.split(_PART), strict=True) if master.ndim == 1 else [(master, weight)]
            )
        ]

    def step(self, state_of: StateOf) -> None:
        self.engine.step()

    def keep_for_backward(self, param: Tensor) -> None:  # noqa: B027
        """Leave a weight that is whole now as it is, until a backward has used it."""

    def after_evaluation_step(self) -> None:  # noqa: B027
        """No backward follows."""

    def without_gathering(self, module: nn.Module) -> AbstractContextManager[None]:
        """A scope in which a forward of `module`, whose weights are held whole, involves no other rank."""
        return nullcontext()

    def before_destroy(self, healthy: bool) -> None:  # noqa: B027
        """`healthy` is false after an exception, when the other ranks cannot be waited for."""

    def after_destroy(self) -> None:  # noqa: B027
        """Take off the module what the engine has left on it."""


def _has_same_bits(first: Tensor, second: Tensor) -> bool:
    """Of two tensors in half precision, of which it overwrites the first. `torch.equal` is not vectorised."""
    return first.itemsize == 2 and not first.view(torch.int16).bitwise_xor_(second.view(torch.int16)).count_nonzero()
