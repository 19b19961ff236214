"""Makes Hugging Face's `generate` work when every forward needs all ranks."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from dszero.parallel.context import Context
from dszero.utils.modules import derives_from
from dszero.utils.patching import method_wrapped


def apply_synced_generation(module: nn.Module, context: Context) -> nn.Module:
    """Sets `synced_gpus`, so that a rank that has finished generating keeps running forwards until all have."""

    def synced(model: nn.Module, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return generate(*args, **{"synced_gpus": context.needs_all_ranks(model), **kwargs})

    for model in module.modules() if context.couples_data_parallel_ranks else ():
        if derives_from(model, "transformers.generation.utils.GenerationMixin"):
            context.undo.enter_context(method_wrapped(model, "generate", functools.partial(synced, model)))
    return module
