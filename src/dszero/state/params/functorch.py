"""Lets `torch.func` work on weights that are sharded."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch._functorch import eager_transforms, vmap
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from dszero.state.params import guard
from dszero.utils.patching import replaced


def are_active() -> bool:
    return torch._C._are_functorch_transforms_active()


def suspended() -> AbstractContextManager[Any]:
    """Suspends `torch.func` transforms, under which new tensors are wrappers that must not become `param.data`."""
    return temporarily_clear_interpreter_stack()


@contextmanager
def gathering_inputs() -> Iterator[None]:
    """All-gathers the inputs of `torch.func` transforms, which bypass the guard and would see empty weights."""

    def checked(wrap: Callable[..., Any]) -> Callable[..., Any]:
        return lambda tensor, *args: wrap(guard.gathered_for("torch.func", tensor), *args)

    @contextmanager
    def with_plain_linear(enter: Any = eager_transforms.jvp_increment_nesting) -> Iterator[int]:
        with enter() as level, replaced(F, "linear", torch._C._nn.linear):  # ZeRO-3's has no forward-mode AD.
            yield level

    with (
        replaced(eager_transforms, "jvp_increment_nesting", with_plain_linear),
        replaced(eager_transforms, "_wrap_for_grad", checked(eager_transforms._wrap_for_grad)),
        replaced(vmap, "_add_batch_dim", checked(vmap._add_batch_dim)),
    ):
        yield
