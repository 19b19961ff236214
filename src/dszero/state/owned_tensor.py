"""`OwnedTensor`, for optimizer state that one rank holds and that a flat shard cannot describe."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from dszero.distributed import ranks
from dszero.state import gather_on_use

aten = torch.ops.aten
_ON_THE_OWNER = {aten._to_copy, aten.alias, aten.clone, aten.detach}


class OwnedTensor(gather_on_use.GatheredOnUse):
    """A tensor of a subclass, or with its own strides or attributes. `local` is that on `owner`, and else empty."""

    local: Tensor
    owner: int

    @staticmethod
    def __new__(cls: type["OwnedTensor"], local: Tensor, owner: int, shape: Sequence[int]) -> "OwnedTensor":
        with torch.inference_mode(False):
            self = Tensor._make_wrapper_subclass(cls, shape, dtype=local.dtype, device=local.device)
        self.local = local
        self.owner = owner
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func.overloadpacket in _ON_THE_OWNER:
            source, *others = args
            return cls(func(source.local, *others, **(kwargs or {})), source.owner, source.shape)
        return gather_on_use.run(func, args, kwargs or {})

    @override
    def all_gather(self, operation: str) -> Tensor:
        self.meet(operation)
        return self.broadcast()

    def broadcast(self) -> Tensor:
        """Returns a copy on every rank. It goes through the host, since only pickling keeps a subclass."""
        own = self.local.detach().cpu() if ranks.rank() == self.owner else None
        return ranks.broadcast_object(own, self.owner).to(self.device, copy=True)  # type: ignore[union-attr]

    @override
    def write_back(self, whole: Tensor) -> None:
        if ranks.rank() == self.owner:
            self.local.copy_(whole)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"OwnedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, on rank {self.owner})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        own = copy.deepcopy(self.local, memo)
        return OwnedTensor(own, self.owner, self.shape)
