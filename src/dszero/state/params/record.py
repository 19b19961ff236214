"""dszero's metadata for a sharded parameter. It is stored on the parameter, so it outlives an engine."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from dszero.distributed import ranks
from dszero.state.flat_shard import FlatShardSpec
from dszero.state.sharded_tensor import ShardedTensor
from dszero.state.spec import ParamSpec

ATTRIBUTE = "_dszero"
_ADDED_BY_ZERO3 = {
    "aligned_size", "all_gather", "all_gather_coalesced", "convert_to_zero_parameters", "is_external_param", "item",
    "nvme_swapper", "padding_size", "partition", "partition_gradients", "partition_numel", "reduce_gradients_at_owner",
    "_z3_optimizer",
}  # fmt: skip


@dataclass
class ParamRecord:
    spec: ParamSpec
    number: int = 0
    """The parameter's position in its module, which is the same on all ranks."""
    sharded: ShardedTensor | None = None
    """The weight as a `ShardedTensor`. The same object is reused, so that tied weights can be detected by identity."""
    aliases: list[weakref.ref[ShardedTensor]] = field(default_factory=list)
    """The views of the weight that the user's code has taken."""
    on_use: Callable[[Any], Tensor | None] | None = None
    """Callback that returns the tensor to compute with when user code uses the sharded weight inside a step."""
    stop_engine: Callable[[], None] | None = None
    """Callback that must run before the weight changes its shape or dtype. The next step starts another engine."""
    on_resize: Callable[[Any, Tensor], None] | None = None
    """Callback for `param.data = x` with another shape or dtype. It unshards the parameter."""
    is_being_saved: bool = False
    """Whether `state_dict` is running, which must not all-gather the weight."""

    # Tensor, expert and pipeline parallelism
    holders: set[Hashable] = field(default_factory=set)
    """The callers that keep the weight all-gathered."""
    set_aside: Tensor | None = None
    """This rank's model-parallel shard, while the parameter holds the full weight."""
    gather_in_step: Callable[[Any, bool], Tensor | None] | None = None
    """Callback that may return the full tensor-parallel weight. It is told whether a `ShardedTensor` would not do."""
    gradient_check: RemovableHandle | None = None

    # ZeRO-3
    prefetches: Any = None
    """The engine's registry of all-gathers in flight."""
    in_state_dict: Tensor | None = None
    """The all-gathered copy of a persistent weight, once a `state_dict` has aliased it."""
    is_offloaded: bool = False
    on_disk: Tensor | None = None
    """The file-backed partition. While the weight is in use, the engine's `ds_tensor` is an in-memory copy of it."""
    written_version: int | None = None
    """The parameter's version when its edits were last written to the partition."""
    written: torch.cuda.Event | None = None

    @property
    def holds_model_shard(self) -> bool:
        return self.spec.is_model_sharded and self.set_aside is None

    def as_sharded(self, storage: Tensor, split: FlatShardSpec) -> ShardedTensor:
        known = self.sharded
        if known is None or (known.dtype, known.device, known.split) != (storage.dtype, storage.device, split):
            known = self.sharded = ShardedTensor(storage, split, self.spec.shape)
        known.local = storage
        return known

    def for_user(self, shard: ShardedTensor) -> ShardedTensor:
        """Tracks `shard` and its views, so that they keep their values through a later `param.data = x`."""
        if shard.aliases is not self.aliases:
            shard.note_in(self.aliases)
        shard.weight_number = self.number
        return shard

    def hand_over(self, whole: Tensor) -> None:
        """Makes the user's aliases of the weight, such as an earlier `state_dict`, aliases of its unsharded data."""
        for reference in self.aliases:
            if (alias := reference()) is not None:
                alias.local = whole.view(-1)
                alias.split = FlatShardSpec.copied(whole.numel(), ranks.world_size(), 0)


def record_of(param: Tensor) -> ParamRecord:
    return vars(param)[ATTRIBUTE]


def spec_of(param: Tensor) -> ParamSpec | None:
    """Returns the parameter's spec, or None if it has no placement on any axis."""
    record = vars(param).get(ATTRIBUTE)
    return None if record is None else record.spec


def model_spec_of(param: Tensor) -> ParamSpec | None:
    """Returns the parameter's spec if it has a placement on the tensor- or expert-parallel axis, or else None."""
    spec = spec_of(param)
    return spec if spec is not None and spec.model_placement is not None else None


def is_on_stages(param: Tensor) -> bool:
    """Whether only some stages of a pipeline hold the parameter."""
    spec = spec_of(param)
    return spec is not None and "pp" in spec.placements


def shape_of(param: Tensor) -> torch.Size:
    """Returns the parameter's full, unsharded shape."""
    if (spec := spec_of(param)) is not None:
        return spec.shape
    return vars(param).get("ds_shape", param.shape)  # The user's own `zero.Init` may have partitioned it.


def set_spec(param: Tensor, spec: ParamSpec) -> None:
    vars(param).setdefault(ATTRIBUTE, ParamRecord(spec)).spec = spec


def drop_record(param: Tensor) -> None:
    record = vars(param).pop(ATTRIBUTE, None)
    if record is not None and record.gradient_check is not None:
        record.gradient_check.remove()


def is_of_zero3(attribute: str) -> bool:
    return attribute.startswith("ds_") or attribute in _ADDED_BY_ZERO3
