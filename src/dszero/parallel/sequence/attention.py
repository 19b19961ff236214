"""Runs Hugging Face attention through DeepSpeed's Ulysses, whose all-to-all turns sequence shards into head shards."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from dszero.errors import ConfigError
from dszero.utils.patching import replaced, replaced_item

FULL_LENGTH = "dszero_whole_length"
"""Keyword argument that carries the full sequence length. Unlike dszero's state, it is still there in recomputation."""


class Attention:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.calls = 0
        # Not at first use, which may be in a compiled block: Dynamo would trace the import.
        from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

        self._ulysses_class = UlyssesSPAttentionHF
        self._group = group
        self._ulysses = functools.lru_cache(maxsize=32)(self._new_ulysses)

    @contextmanager
    def serving(self, implementation: str) -> Iterator[None]:
        """Patches attention temporarily. DeepSpeed's patch is permanent, global, and drops padding or window masks."""
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        ours = functools.partial(self._attend, ALL_ATTENTION_FUNCTIONS[implementation])
        with replaced_item(ALL_ATTENTION_FUNCTIONS._local_mapping, implementation, ours):
            yield

    def _attend(self, core: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if kwargs.pop(FULL_LENGTH, None) is None:
            return core(module, *args, **kwargs)
        query, key, value, *rest = args
        mask = rest[0] if rest else kwargs.pop("attention_mask", None)
        has_bias = (getattr(mask, "ndim", 0) == 4 and mask.shape[1] > 1) or any(
            kwargs.get(name) is not None for name in ("s_aux", "position_bias")
        )
        if has_bias or value.shape != key.shape:
            raise ConfigError(
                f"parallel.sequence cannot distribute the heads of {type(module).__name__}, which has a bias for each, "
                "or values of another size than its keys. Set parallel.sequence=1."
            )
        rows, heads, length, size = query.shape
        if kwargs.get("position_ids") is None:
            kwargs["position_ids"] = torch.arange(length, device=query.device)[None] + length * self._group.rank()
        self.calls += 1
        # With fewer key-value heads than ranks, Ulysses overwrites this attribute and never restores it.
        with replaced(module, "num_key_value_groups", heads // key.shape[1]):
            output, _ = self._ulysses(core, rows, heads, size, key.shape[1])(module, query, key, value, mask, **kwargs)
        return output.unflatten(-1, (heads, size)), None

    def _new_ulysses(self, core: Callable[..., Any], rows: int, heads: int, size: int, key_heads: int) -> Any:
        return self._ulysses_class(core, rows, heads, size, key_heads, 1, self._group, seq_length_is_variable=True)
