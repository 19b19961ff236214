"""Implements the expert-parallel forward. The model's own code still routes the tokens and runs the experts.

AutoEP would replace the model's router and weights with its own, and DeepSpeed's `MoE` needs equal batch sizes.
"""

import functools
import inspect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dszero.errors import ShardError
from dszero.parallel.expert.dispatch import Dispatch
from dszero.parallel.expert.plan import ExpertPlan
from dszero.state.params import model_parallel
from dszero.state.unguarded import unguarded
from dszero.utils.modules import is_deepspeed_experts
from dszero.utils.patching import method_wrapped, replaced

StartDispatch = Callable[[nn.Module, Tensor, Tensor], Dispatch]


@contextmanager
def sharded_forwards(plan: ExpertPlan, start_dispatch: StartDispatch) -> Iterator[None]:
    placements = plan.placements()
    with ExitStack() as scope:
        for experts, name in plan.layers.items():
            kind = _Listed if is_deepspeed_experts(experts) else _Stacked
            weights = [param for param in experts.parameters() if param in placements]
            forward = kind(experts, name, weights, plan, start_dispatch)
            scope.enter_context(method_wrapped(experts, "forward", torch.compiler.disable(forward.run)))
            # Activation checkpointing inside an expert calls these again in the backward.
            for part in forward.own.modules() if isinstance(forward, _Listed) else ():
                if not isinstance(part, nn.ModuleList):
                    scope.enter_context(method_wrapped(part, "forward", _run_unguarded))
        yield


def _run_unguarded(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `forward` on the local shards, bypassing the guard that shows full shapes to user code."""
    with unguarded():
        return forward(*args, **kwargs)


class _ShardedExperts(ABC):
    def __init__(
        self, experts: Any, name: str, weights: list[Any], plan: ExpertPlan, start_dispatch: StartDispatch
    ) -> None:
        self._experts = experts
        self._name = name
        self._weights = weights
        self._dims = plan.dims
        self._start_dispatch = functools.partial(start_dispatch, experts)

    def run(self, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        held = set(map(model_parallel.is_gathered, self._weights))
        if held == {True}:
            return forward(*args, **kwargs)
        if True in held:
            raise ShardError(f"Some weights of {self._name} are gathered, and some are not. Gather the whole module.")
        return self._run_sharded(forward, *(inspect.signature(forward).bind(*args, **kwargs).args if kwargs else args))

    @abstractmethod
    def _run_sharded(self, forward: Callable[..., Tensor], *args: Tensor) -> Tensor: ...


class _Stacked(_ShardedExperts):
    def _run_sharded(self, forward: Callable[..., Tensor], *args: Tensor) -> Tensor:
        tokens, choices, scores = args
        chosen = choices.reshape(-1)
        counts = chosen.new_zeros(self._experts.num_experts).scatter_add_(0, chosen, torch.ones_like(chosen))
        order = chosen.argsort(stable=True)
        dispatch = self._start_dispatch(counts, tokens[order // choices.shape[-1]])
        returned = dispatch.back(self._run_own(forward, dispatch.arrived, dispatch.counts))
        results = torch.empty_like(returned).index_copy_(0, order, returned).unflatten(0, choices.shape)
        return (results * scores.unsqueeze(-1)).sum(1).to(tokens.dtype)

    def _run_own(self, forward: Callable[..., Tensor], rows: Tensor, counts: Tensor) -> Tensor:
        (ranks, own) = counts.shape
        arrived = len(rows)
        choices = torch.arange(own, device=rows.device).repeat(ranks)
        if arrived:
            choices = choices.repeat_interleave(counts.flatten(), output_size=arrived)
        else:  # Use a dummy row, since the backward must pass through here even with no tokens.
            rows = nn.functional.pad(rows, (0, 0, 0, 1))
            choices = choices[:1]
        with replaced(self._experts, "num_experts", own):
            results = _run_unguarded(forward, rows, choices[:, None], rows.new_ones(len(rows), 1))
        return results if arrived else results[:0]


class _Listed(_ShardedExperts):
    @functools.cached_property
    def own(self) -> nn.ModuleList:
        count = len(self._experts.deepspeed_experts) // self._dims.ep
        return self._experts.deepspeed_experts[self._dims.index("ep") * count :][:count]

    def _run_sharded(self, forward: Callable[..., Tensor], *args: Tensor) -> Tensor:
        """Calls each expert on each source rank's rows separately, as under DDP, since an expert may mix rows."""
        (slots,) = args
        own = self.own
        _, count, capacity, _ = slots.shape
        dispatch = self._start_dispatch(torch.full((count,), capacity, device=slots.device), slots.flatten(0, 2))
        inputs = dispatch.arrived.split([rows // len(own) for rows in dispatch.receive_counts for _ in own])
        outputs = [_run_unguarded(expert, rows[None, None]) for expert, rows in zip(itertools.cycle(own), inputs)]
        results = torch.cat([each[0] if isinstance(each, tuple) else each for each in outputs], 2).flatten(0, 2)
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in self._weights):
            results.requires_grad_()  # The local experts may be frozen while another rank's need these gradients.
        return dispatch.back(results).unflatten(0, (1, count, capacity))
