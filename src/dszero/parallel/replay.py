"""Runs a block a second time from the state that it found the first time: its buffers, and a Hugging Face cache."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

_ALWAYS_KEPT = 2**16
"""A buffer of up to so many elements may have changed without a mark, as a batch norm's statistics do."""
_starts: WeakKeyDictionary[Any, tuple[Any, set[int]]] = WeakKeyDictionary()
"""Each cache as it was when the model's call began, and the blocks that have had it since."""


class Replay:
    """Its first call is the real one. Later ones give the same values, and change nothing."""

    def __init__(
        self, block: nn.Module, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self._block = block
        self._forward = forward
        self._args = args
        self._kwargs = kwargs
        self._buffers: dict[tuple[nn.Module, str], Tensor] | None = None

    def __call__(self, *_: Any) -> Any:
        if self._buffers is None:
            return self._run_first()
        present = {(owner, name): owner._buffers[name] for owner, name in self._buffers}
        try:
            for (owner, name), buffer in self._buffers.items():
                owner._buffers[name] = buffer.clone()
            args, kwargs = self._with_caches(_copy_of)
            return self._forward(*args, **kwargs)
        finally:
            for (owner, name), original in present.items():
                owner._buffers[name] = original

    def _run_first(self) -> Any:
        before = {
            (owner, name): (buffer, buffer._version, buffer.detach().clone())
            for owner in self._block.modules()
            for name, buffer in owner.named_buffers(recurse=False)
            if not buffer.is_inference()
        }
        args = self._args
        kwargs = self._kwargs
        self._args, self._kwargs = self._with_caches(self._start_of)
        output = self._forward(*args, **kwargs)
        self._buffers = {
            (owner, name): values
            for (owner, name), (buffer, version, values) in before.items()
            if buffer.numel() <= _ALWAYS_KEPT or buffer._version != version or owner._buffers[name] is not buffer
        }
        return output

    def _with_caches(self, change: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        args = [change(each) if is_cache(each) else each for each in self._args]
        return args, {key: change(each) if is_cache(each) else each for key, each in self._kwargs.items()}

    def _start_of(self, cache: Any) -> Any:
        """A copy for each block would keep the earlier blocks' keys and values until the backward."""
        if cache not in _starts or id(self._block) in _starts[cache][1]:
            _starts[cache] = _copy_of(cache), set()
        start, blocks = _starts[cache]
        blocks.add(id(self._block))
        return start


def is_cache(value: Any) -> bool:
    return any(kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__)


def forget_caches(arguments: Iterable[Any]) -> None:
    """For a call that fills them and will not be replayed."""
    for cache in filter(is_cache, arguments):
        _starts.pop(cache, None)


def _copy_of(value: Any) -> Any:
    """It shares the tensors, which a cache replaces as it grows."""
    if isinstance(value, list):
        return list(map(_copy_of, value))
    if isinstance(value, dict):
        return copy.copy(value)
    if is_cache(value):
        value = copy.copy(value)
        vars(value).update({name: _copy_of(each) for name, each in vars(value).items()})
    return value
