"""Sends tokens to the ranks of their experts and back, with the all-to-all of DeepSpeed's AutoEP."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from dszero.distributed.order import CollectiveOp
from dszero.parallel.context import Context
from dszero.parallel.expert.plan import ExpertPlan
from dszero.state.gradients import once_differentiable

_FORWARD = "runs {}"
_BACKWARD = "runs the backward of {}"
_RETURN = "returns the gradients of {}"
_ADVICE = (
    "Under parallel.expert, every rank must run the same layers of experts in the same order, in the forward and the "
    "backward. Let no branch, loss or choice of `inputs` leave one out on some ranks, or run inside dszero.gathered."
)


class Dispatch(Protocol):
    """One token dispatch. Rows are sent sorted by expert, and arrive sorted by source rank and then by expert."""

    arrived: Tensor
    receive_counts: list[int]
    """Number of rows received from each rank."""
    counts: Tensor
    """Number of rows received from each rank for each local expert."""

    def back(self, rows: Tensor) -> Tensor: ...


class TokenDispatcher:
    """Dispatches tokens to their experts by all-to-all. Every rank must call it in the same order."""

    def __init__(self, plan: ExpertPlan, context: Context) -> None:
        self._plan = plan
        self._context = context

    def dispatch(self, experts: nn.Module, counts: Tensor, rows: Tensor) -> Dispatch:
        """Sends `rows` to their experts. `counts` is the number of rows for each expert."""
        check_order = functools.partial(self._check_order, self._plan.layers[experts])
        check_order(_FORWARD)
        return _Dispatch(counts, rows, self._plan.dims.group("ep"), check_order)

    def _check_order(self, name: str, action: str) -> None:
        self._context.order.check(CollectiveOp(action.format(name), _ADVICE))
        if action == _BACKWARD and (engine := self._context.engine):
            engine.layout.before_token_dispatch()


class _Dispatch:
    def __init__(self, counts: Tensor, rows: Tensor, group: Any, check_order: Callable[[str], None]) -> None:
        self._group = group
        self._check_order = check_order
        outgoing = F.pad(counts.view(group.size(), -1), (0, 1), value=int(rows.requires_grad))
        dist.all_to_all_single(incoming := torch.empty_like(outgoing), outgoing, group=group)
        self.counts = incoming[:, :-1]
        totals = torch.stack([outgoing[:, :-1].sum(1), self.counts.sum(1), incoming[:, -1]])
        self._send_counts, self.receive_counts, need_gradients = totals.tolist()
        if any(need_gradients) and not rows.requires_grad:  # The backward all-to-all needs every rank.
            rows = rows.detach().requires_grad_()
        self.arrived = self._send(rows, self._send_counts, self.receive_counts, _RETURN)

    def back(self, rows: Tensor) -> Tensor:
        return once_differentiable(
            self._send(rows, self.receive_counts, self._send_counts, _BACKWARD), "parallel.expert"
        )

    def _send(self, rows: Tensor, sent: list[int], received: list[int], action_in_backward: str) -> Tensor:
        from deepspeed.module_inject.auto_ep_layer import _AllToAllV

        result = _AllToAllV.apply(self._group, rows, sent, received)
        check_order = self._check_order
        if result.requires_grad:
            result.register_hook(lambda _: check_order(action_in_backward))
        return result
