"""Joins the ranks' parts of a sequence, which is dimension 1.

Each rank's loss is the whole batch's, and the engine averages over all ranks. So a part's gradient must be the sum of
what every rank's copy of the whole gives it, and cutting a part is torch's own slicing.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dszero.state.gradients import once_differentiable

aten = torch.ops.aten


def own_part(whole: Tensor, group: dist.ProcessGroup) -> Tensor:
    return whole.chunk(group.size(), 1)[group.rank()].contiguous()


def entering(whole: Tensor, group: dist.ProcessGroup) -> Tensor:
    """`own_part`, for a tensor whose gradient the user may ask for, which must be the true one on each rank."""
    return _Enter.apply(whole, group)


def joined(part: Tensor, group: dist.ProcessGroup, on_demand: bool = False) -> Tensor:
    """With `on_demand`, the ranks exchange nothing unless the values are used, which all of them must then do."""
    return once_differentiable(_Join.apply(part, group, on_demand), "parallel.sequence")


def unjoined(whole: Tensor) -> Tensor | None:
    """This rank's part of a tensor that is joined on demand, and has not been yet. It is for `summed` to follow."""
    return _Unjoin.apply(whole) if _is_apart(whole) else None


def summed(value: Tensor, group: dist.ProcessGroup) -> Tensor:
    dist.all_reduce(total := value.detach().clone(), group=group)
    return total + (value - value.detach())


def _gather(part: Tensor, group: dist.ProcessGroup) -> Tensor:
    parts = [torch.empty_like(part, memory_format=torch.contiguous_format) for _ in range(group.size())]
    dist.all_gather(parts, part.contiguous(), group)
    return torch.cat(parts, 1)


class _OnDemand(Tensor):
    part: Tensor
    group: dist.ProcessGroup
    whole: list[Tensor]
    """Empty until the first use. Aliases share the list."""

    @staticmethod
    def __new__(cls: type["_OnDemand"], part: Tensor, group: dist.ProcessGroup, whole: list[Tensor]) -> "_OnDemand":
        shape = (len(part), part.shape[1] * group.size(), *part.shape[2:])
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=part.dtype, device=part.device)
        self.part = part
        self.group = group
        self.whole = whole
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        is_alias = func in (aten.detach.default, aten.alias.default)
        if is_alias or (func is aten.view.default and tuple(args[1]) == first.shape):  # As the engine's hooks make.
            return cls(first.part, first.group, first.whole)
        plain_args, plain_kwargs = tree_map_only(cls, cls._values, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        return first if isinstance(first, cls) and result is plain_args[0] else result

    def _values(self) -> Tensor:
        if not self.whole:
            self.whole.append(_gather(self.part, self.group))
        return self.whole[0]

    def numpy(self, *, force: bool = False) -> Any:
        return self._values().numpy(force=force)

    def tolist(self) -> Any:
        return self._values().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Tensor of shape {tuple(self.shape)}, which its ranks will join when it is used"


def _is_apart(tensor: Tensor) -> bool:
    return isinstance(tensor, _OnDemand) and not tensor.whole


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return own_part(whole, group).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _gather(gradient / ctx.group.size(), ctx.group), None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: dist.ProcessGroup, on_demand: bool) -> Tensor:
        ctx.group = group
        return _OnDemand(part.detach(), group, []) if on_demand else _gather(part, group)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor, None, None]:
        group = ctx.group
        if _is_apart(gradient):  # It is the same on all ranks.
            return gradient.part * group.size(), None, None
        parts = torch.stack(gradient.chunk(group.size(), 1))
        dist.all_to_all_single(received := torch.empty_like(parts), parts, group=group)
        return received.sum(0), None, None


class _Unjoin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: _OnDemand) -> Tensor:
        ctx.group = whole.group
        return whole.part.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _OnDemand(gradient, ctx.group, [])
