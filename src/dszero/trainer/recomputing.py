"""Activation checkpointing."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dszero.engine.blocks import outermost, repeated_blocks
from dszero.engine.patching import method_replaced
from dszero.errors import ConfigError, nearest, raise_problems


def blocks_to_recompute(module: nn.Module, setting: bool | Sequence[str]) -> list[nn.Module]:
    if isinstance(setting, bool):
        if setting and not repeated_blocks(module):
            raise ConfigError(
                f"activation_checkpointing=True: {type(module).__name__} has no list of blocks of one class. Name the "
                "classes whose activations are to be recomputed."
            )
        return repeated_blocks(module) if setting else []
    present = {type(each).__name__ for each in module.modules() if each is not module}
    raise_problems(
        f"activation_checkpointing: the module has no {name}. "
        + (f"Did you mean {match}?" if (match := nearest(name, present)) else "Remove the name.")
        for name in setting
        if name not in present
    )
    return outermost(module, lambda each: type(each).__name__ in setting)


@contextmanager
def recomputing(blocks: Sequence[nn.Module]) -> Iterator[None]:
    with ExitStack() as scope:
        for block in blocks:
            scope.enter_context(method_replaced(block, "forward", _Recomputed(block)))
        yield


class _Recomputed:
    """A class, so that a deep copy of the block, as for an average, runs its own weights."""

    def __init__(self, block: nn.Module) -> None:
        self._block, self._own_forward = block, vars(block).get("forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward: Callable[..., Any] = self._own_forward or functools.partial(type(self._block).forward, self._block)
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        # A second pass would add to a Hugging Face cache again, which is of no use to a loss anyway.
        args = tuple(None if _is_cache(value) else value for value in args)
        kwargs = {key: None if _is_cache(value) else value for key, value in kwargs.items()}
        if torch.compiler.is_compiling():
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)
        contexts = lambda: (ExitStack(), _StatisticsKept(self._block))  # noqa: E731
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False, context_fn=contexts)


def _is_cache(value: Any) -> bool:
    return type(value).__module__ == "transformers.cache_utils"


class _StatisticsKept:
    """The second pass through a batch norm must not count again. Each backward through the block enters anew."""

    def __init__(self, block: nn.Module) -> None:
        self._norms = [each for each in block.modules() if getattr(each, "track_running_stats", False)]

    def __enter__(self) -> None:
        self._buffers = [dict(norm._buffers) for norm in self._norms]
        for norm in self._norms:
            norm._buffers.update({name: buffer.clone() for name, buffer in norm.named_buffers(recurse=False)})

    def __exit__(self, *_: Any) -> None:
        for norm, buffers in zip(self._norms, self._buffers, strict=True):
            norm._buffers.update(buffers)
