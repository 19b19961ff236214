"""Lets `torch.func` and `torch.autograd.Function` work on weights that are sharded."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch._functorch import eager_transforms, vmap
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd.function import _SingleLevelFunction

from dszero.state.gather_on_use import GatheredOnUse
from dszero.state.params import guard
from dszero.utils.patching import replaced


def are_active() -> bool:
    return torch._C._are_functorch_transforms_active()


def suspended() -> AbstractContextManager[Any]:
    """Suspends `torch.func` transforms, under which new tensors are wrappers that must not become `param.data`."""
    return temporarily_clear_interpreter_stack()


@contextmanager
def gathering_inputs() -> Iterator[None]:
    """All-gathers the inputs of transforms and of a custom `Function`. Both bypass the guard."""

    def whole(tensor: Any) -> Any:
        tensor = guard.gathered_for(tensor)
        with suspended():
            return tensor.view_as(tensor).clone() if isinstance(tensor, GatheredOnUse) else tensor

    def checked(wrap: Callable[..., Any]) -> Callable[..., Any]:
        return lambda tensor, *args: wrap(whole(tensor), *args)

    @contextmanager
    def with_plain_linear(enter: Any = eager_transforms.jvp_increment_nesting) -> Iterator[int]:
        with enter() as level, replaced(F, "linear", torch._C._nn.linear):  # ZeRO-3's has no forward-mode AD.
            yield level

    with (
        replaced(eager_transforms, "jvp_increment_nesting", with_plain_linear),
        replaced(eager_transforms, "_wrap_for_grad", checked(eager_transforms._wrap_for_grad)),
        replaced(_SingleLevelFunction, "apply", classmethod(torch.compiler.disable(_apply))),
        replaced(vmap, "_add_batch_dim", checked(vmap._add_batch_dim)),
    ):
        yield


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Sits between `Function.apply` and its C++ base, so it also catches an `apply` that was bound at import."""
    if torch._C._is_torch_function_enabled():
        args = tuple(map(guard.gathered_for, args))
    return super(_SingleLevelFunction, cls).apply(*args, **kwargs)
