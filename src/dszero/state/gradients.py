"""Functions that set, gather and clip the reduced gradients, which are stored in `p.grad`, sharded or in full."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from dszero.errors import StepError
from dszero.state.norms import total_norm
from dszero.state.sharded_tensor import ShardedTensor, full_tensor, local
from dszero.state.unguarded import runs_unguarded, unguarded


def set_gradient(param: Tensor, gradient: Tensor | None) -> None:
    """Sets `param.grad`, even if the parameter is partitioned, or is in half precision with an fp32 gradient."""
    with unguarded():
        if gradient is None or _form(gradient) == _form(param):
            param.grad = gradient
            return
        data = param.data
        param.data = torch.empty((), dtype=gradient.dtype, device=gradient.device).expand(gradient.shape)
        param.grad = gradient
        param.data = data


def _form(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


@runs_unguarded
def take_gradients(params: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    gradients = {param: param.grad for param in params if param.grad is not None}
    for param in gradients:
        param.grad = None
    return gradients


@contextmanager
def gradients_aside(params: Iterable[Tensor]) -> Iterator[None]:
    gradients = take_gradients(params)
    try:
        yield
    finally:
        for param, gradient in gradients.items():
            set_gradient(param, gradient)


@contextmanager
def unfrozen(params: Iterable[Tensor]) -> Iterator[None]:
    """Temporarily unfreezes `params`. The engine skips parameters that are frozen at startup, which may train later."""
    thawed = [param for param in params if not param.requires_grad]
    try:
        for param in thawed:
            param.requires_grad = True
        yield
    finally:
        for param in thawed:
            param.requires_grad = False


@contextmanager
def frozen(params: Iterable[Tensor]) -> Iterator[None]:
    """Temporarily freezes `params`, so that the engine leaves them alone."""
    trained = [param for param in params if param.requires_grad]
    try:
        for param in trained:
            param.requires_grad = False
        yield
    finally:
        for param in trained:
            param.requires_grad = True


def all_gather_gradients(params: Iterable[Tensor]) -> None:
    for param in params:
        if isinstance(param.grad, ShardedTensor):
            set_gradient(param, full_tensor(param.grad))


def once_differentiable(tensor: Tensor, setting: str) -> Tensor:
    """Makes `create_graph=True` raise at `tensor`, the output of a collective whose backward is opaque to autograd."""

    def refuse_a_graph(_: Tensor) -> None:
        if torch.is_grad_enabled():
            raise StepError(f"{setting} has no second derivatives, as create_graph=True needs. Remove either.")

    if tensor.requires_grad:
        tensor.register_hook(refuse_a_graph)
    return tensor


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def gradients_of(optimizer: Optimizer) -> list[Tensor]:
    return [param.grad for param in parameters_of(optimizer) if param.grad is not None]


def are_finite(gradients: list[Tensor]) -> bool:
    return bool(total_norm(gradients, math.inf).isfinite())


@torch.no_grad()
def clip(gradients: list[Tensor], limit: float, by_value: bool, order: float = 2) -> Tensor:
    """Clips gradients as torch does. Returns their norm from before, or their largest magnitude with `by_value`."""
    norm = total_norm(gradients, math.inf if by_value else order)
    parts = [local(gradient) for gradient in gradients]
    if by_value:
        for part in parts:
            part.clamp_(-limit, limit)
    else:
        factor = (limit / (norm + 1e-6)).clamp(max=1.0)
        for device in {part.device for part in parts}:  # Offloaded gradients are on the host.
            torch._foreach_mul_([part for part in parts if part.device == device], factor.to(device))
    return norm
