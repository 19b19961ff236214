"""Modules that have shapes and no values."""

import copy
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn

from dszero.engine.partition import shape_of

M = TypeVar("M", bound=nn.Module)


@contextmanager
def without_weights() -> Iterator[None]:
    """What is built inside lies on the meta device, and `from_pretrained` reads only the model's config."""
    with ExitStack() as scope:
        if importlib.util.find_spec("transformers"):
            from transformers import PreTrainedModel

            scope.enter_context(mock.patch.object(PreTrainedModel, "from_pretrained", classmethod(_from_config)))
        with torch.device("meta"):
            yield


def _from_config(kind: Any, name: str, *_: Any, config: Any = None, **options: Any) -> Any:
    config = kind.config_class.from_pretrained(config or name) if isinstance(config, str | None) else config
    dtype = options.get("dtype") or options.get("torch_dtype") or "auto"
    chosen = {key: options[key] for key in ("attn_implementation",) if key in options}
    return kind._from_config(config, dtype=config.dtype if dtype == "auto" else dtype, **chosen).eval()


def outline(module: M, make: Callable[[torch.Size, torch.dtype], Tensor]) -> M:
    """A copy of the module's structure, with tensors from `make`. Running it leaves the original as it is."""
    copies: dict[int, Any] = {}

    def of_tensor(tensor: Tensor | None) -> Tensor | None:
        if tensor is not None and id(tensor) not in copies:
            made = make(shape_of(tensor), tensor.dtype)
            copies[id(tensor)] = nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else made
        return copies.get(id(tensor))

    def of_module(original: Any) -> Any:
        if original is None or id(original) in copies:
            return copies.get(id(original))
        copies[id(original)] = made = object.__new__(type(original))
        own = vars(original).items()
        vars(made).update(
            {name: copy.copy(each) if isinstance(each, list | dict | set) else each for name, each in own}
        )
        vars(made).update(
            _parameters={name: of_tensor(each) for name, each in dict.items(original._parameters)},
            _buffers={name: of_tensor(each) for name, each in original._buffers.items()},
            _modules={name: of_module(each) for name, each in original._modules.items()},
        )
        vars(made).pop("forward", None)  # It would be bound to the original.
        return made

    return of_module(module)
