"""Full copies that stand in for a sharded weight until the next step, where shards cannot hold what a hook has done.

A hook may write other values on each rank, before its own `broadcast`. Or it may exchange `x.data` and `p.data`.
"""

import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dszero.distributed import ranks
from dszero.errors import ShardError
from dszero.utils.checksum import checksum
from dszero.utils.frames import calling_line

NO_SHARED_MEMORY = "`x.data = y` cannot keep x on the memory of y, of which this rank holds a shard. Assign y.clone()."
_BLOCK = 2**22


class FullCopies:
    def __init__(self) -> None:
        self.wholes: dict[int, Tensor] = {}
        """This rank's version of each weight that differs by rank, by the weight's number."""
        self._line = ""
        self._borrowed: list[tuple[weakref.ref[Tensor], int, Any, str]] = []

    def note_write(self, number: int, whole: Tensor) -> None:
        """Every rank must call this."""
        self.wholes.pop(number, None)
        if differ([whole]):
            self.wholes[number] = whole.detach().clone()
            self._line = calling_line()

    def note_borrowed(self, target: Tensor, copy: Tensor, alias: Any) -> None:
        """Records that `target.data = alias` has given `target` only a `copy`."""
        self._borrowed.append((weakref.ref(target), copy.data_ptr(), alias, calling_line()))

    def end(self) -> None:
        borrowed = self._borrowed
        self._borrowed = []
        for reference, address, alias, line in borrowed:
            if alias.aliases is not None and (target := reference()) is not None and target.data_ptr() == address:
                raise ShardError(f"{NO_SHARED_MEMORY} That was at {line}.")
        if self.wholes:
            self.wholes = {}
            warnings.warn(
                f"A sharded weight was written with other values on each rank, last at {self._line}. Under DDP the "
                "ranks would now train different weights. Here each keeps its values for its own shard. Broadcast it.",
                stacklevel=1,
            )


def differ(tensors: Iterable[Tensor]) -> bool:
    """Whether the ranks' values differ. Every rank must call this."""
    blocks = (block for each in tensors for block in each.detach().resolve_conj().reshape(-1).split(_BLOCK))
    real = (torch.view_as_real(block).view(-1) if block.is_complex() else block for block in blocks)
    return not ranks.are_equal(hash(tuple(int(checksum(block)) for block in real)) // 2)
