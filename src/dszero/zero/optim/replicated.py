"""Steps any optimizer as DDP does: on full weights and gradients, with the same state on every rank."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dszero.state.gradients import parameters_of, set_gradient
from dszero.state.optim.whole import state_tensors
from dszero.state.sharded_tensor import ShardedTensor, full_tensor
from dszero.state.sparse import take_used_rows, to_sparse
from dszero.state.unguarded import runs_unguarded, unguarded
from dszero.state.view import ShardView
from dszero.utils.dtypes import master_dtype
from dszero.utils.patching import replaced
from dszero.zero.engine import Engine


def step_replicated(
    engine: Engine,
    optimizer: Optimizer,
    step: Callable[..., Any],
    closure: Callable[[], Any] | None,
    kwargs: dict[str, Any],
) -> Any:
    """Runs the optimizer's original `step` on full tensors. It may call the closure at any point, and repeatedly."""
    with ExitStack() as scope:

        def sharded_again() -> Any:
            assert closure is not None
            scope.close()
            result = closure()
            scope.enter_context(_all_gathered(engine, optimizer))
            return result

        scope.enter_context(_all_gathered(engine, optimizer, are_gradients_final=closure is None))
        result = step(closure=sharded_again, **kwargs) if closure else step(**kwargs)
    engine.step(optimizer)  # Finishes the engine's step, which copies the new weights into its buffers.
    engine.store(state_tensors(optimizer))
    engine.view.readable.difference_update(parameters_of(optimizer))
    return result


@contextmanager
def _all_gathered(engine: Engine, optimizer: Optimizer, are_gradients_final: bool = True) -> Iterator[None]:
    engine.prepare_for_step(are_gradients_final)
    view = engine.view
    view.place_state_of(optimizer)
    params = [param for param in parameters_of(optimizer) if param in view.params]
    with view.gathered([], params, grads=True), replaced(view, "in_optimizer", True), ExitStack() as scope:
        device = engine.state_device
        for param in filter(engine.shards.__contains__, params):
            if (param.dtype, param.device) != (master_dtype(param.dtype), device):
                scope.enter_context(_as_master(view, param, device))
        dense = {param: param.grad for param in params if param.grad is not None and are_gradients_final}
        for param, rows in take_used_rows(view, dense).items():
            scope.callback(set_gradient, param, dense[param])
            set_gradient(param, to_sparse(dense[param], rows))
        memory = {param: param.data for param in params}
        yield
        dropped = {old.data_ptr() for param, old in memory.items() if old.data_ptr() != param.data_ptr()}
        for value in state_tensors(optimizer) if dropped else ():
            if type(value) is Tensor and value.data_ptr() in dropped:  # The engine will overwrite this memory.
                value.data = value.clone()


@contextmanager
def as_stepped(view: ShardView, optimizer: Optimizer) -> Iterator[None]:
    """Swaps in placeholder data with the step's dtype and device, because torch casts loaded state to match those."""
    assert view.engine is not None
    with unguarded():
        weights = {param: param.data for param in parameters_of(optimizer) if param in view.engine.shards}
    try:
        for param, weight in weights.items():
            blank = torch.empty((), dtype=master_dtype(weight.dtype), device=view.engine.state_device)
            _set_data(param, blank.expand(weight.shape))
        yield
    finally:
        for param, weight in weights.items():
            _set_data(param, weight)


@runs_unguarded
def _set_data(param: Tensor, value: Tensor) -> None:
    param.data = value


@contextmanager
def _as_master(view: ShardView, param: Tensor, device: torch.device) -> Iterator[None]:
    """Presents `param` to the optimizer in full precision, on the device of its optimizer state."""
    weight = param.data
    dtype = master_dtype(weight.dtype)
    gradient = param.grad
    param.grad = None
    _set_data(param, full_tensor(view.master(param)).to(device, dtype, copy=True))
    set_gradient(param, None if gradient is None else gradient.to(device, dtype))
    try:
        yield
    finally:
        stepped = param.data
        edited = param.grad
        param.grad = None
        _set_data(param, weight.copy_(stepped))
        is_same = edited is None or gradient is None
        set_gradient(param, edited if is_same else gradient.copy_(edited))  # type: ignore[union-attr,arg-type]
        if (master := view.masters.get(param)) is not None:
            view.assign(master if isinstance(master, ShardedTensor) else master.data, stepped)
