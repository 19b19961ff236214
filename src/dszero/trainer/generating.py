"""Lets a Hugging Face model generate at stage 3, where each of its forwards needs every rank."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from dszero.engine.patching import method_replaced


@contextmanager
def generating_together(module: nn.Module, needs_all_ranks: Callable[[nn.Module], bool]) -> Iterator[None]:
    """A rank that has finished keeps running forwards, until all have."""
    with ExitStack() as scope:
        for model in module.modules():
            if any(kind.__name__ == "GenerationMixin" for kind in type(model).__mro__):
                scope.enter_context(method_replaced(model, "generate", _Generate(model, needs_all_ranks)))
        yield


class _Generate:
    def __init__(self, model: Any, needs_all_ranks: Callable[[nn.Module], bool]) -> None:
        self._model, self._generate, self._needs_all_ranks = model, model.generate, needs_all_ranks

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._generate(*args, **{"synced_gpus": self._needs_all_ranks(self._model), **kwargs})

    def __reduce__(self) -> Any:
        """A copy of the model has whole weights."""
        return functools.partial, (type(self._model).generate, self._model)
