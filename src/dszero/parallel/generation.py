"""Lets a Hugging Face model generate where each of its forwards needs every rank."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from dszero.utils.modules import derives_from
from dszero.utils.patching import method_wrapped


@contextmanager
def generating_together(module: nn.Module, needs_all_ranks: Callable[[nn.Module], bool]) -> Iterator[None]:
    """A rank that has finished keeps running forwards, until all have."""

    def together(model: nn.Module, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return generate(*args, **{"synced_gpus": needs_all_ranks(model), **kwargs})

    with ExitStack() as scope:
        for model in module.modules():
            if derives_from(model, "transformers.generation.utils.GenerationMixin"):
                scope.enter_context(method_wrapped(model, "generate", functools.partial(together, model)))
        yield
