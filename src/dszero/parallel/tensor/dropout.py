"""Gives each tensor-parallel rank its own dropout masks for its own features, and the same masks for all else.

Switching the generator between a column and a row layer would not do: a replicated tensor may get dropout there too, as
LoRA's input does. So the activations say for themselves which kind they are.
"""

import re
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from dszero.utils.patching import Changes, replaced, reversible
from dszero.utils.rng import own_stream

_RANDOM = re.compile(r"rand|dropout|bernoulli|gumbel|rrelu|attention|attn|^(normal|uniform)_?$")
_LIKE_ANOTHER = {"to", "type_as", "view_as", "reshape_as", "expand_as"}


class Local(Tensor):
    """An activation that is computed from a column layer's output, and so differs between the ranks."""

    tp_rank: ClassVar[int] = 0

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_random, makes_new, takes_form = _traits(getattr(func, "__name__", ""))
        if (
            makes_new
            or (takes_form and not isinstance(args[0], cls))
            or not all(issubclass(cls, each) for each in types)
        ):
            args, kwargs = tree_map_only(cls, _plain, (args, kwargs))
            return func(*args, **kwargs)
        if _computes_gradients():  # A compiled backward takes only plain gradients from the one before it.
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if is_random:
            return _in_own_stream(func, types, args, kwargs)
        if func is Tensor.detach and not torch.compiler.is_compiling():
            with torch._C.DisableTorchFunctionSubclass():  # ZeRO-3 returns this from each layer, to be edited in place.
                return as_local(func(*args))
        return super().__torch_function__(func, types, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return _plain(self).clone()


@reversible
def marking(tp_rank: int) -> Changes:
    from torch._functorch import config

    yield replaced(Local, "tp_rank", tp_rank)
    if hasattr(config, "check_custom_op_aliasing"):  # That check of a graph's first call fails on any subclass.
        yield config.patch(check_custom_op_aliasing=False)


def as_local(output: Tensor) -> Tensor:
    """Marks a new tensor in place, since an alias could not be modified in place as freely."""
    if type(output) is Tensor:
        output.__class__ = Local
    return output


def _computes_gradients() -> bool:
    """A recomputation is in the backward too, but records a graph."""
    is_eager = not torch.compiler.is_compiling()
    return is_eager and not torch.is_grad_enabled() and torch._C._current_graph_task_id() >= 0


def _plain(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor)


@torch.compiler.assume_constant_result
def _traits(name: str) -> tuple[bool, bool, bool]:
    return bool(_RANDOM.search(name)), name.startswith("new_"), name in _LIKE_ANOTHER


@torch.compiler.disable
def _in_own_stream(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    device = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, Local)).device
    with own_stream(device, Local.tp_rank):
        return super(Local, Local).__torch_function__(func, types, args, kwargs)
