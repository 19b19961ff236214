"""Estimates the state of one optimizer, and words its line of the start-up summary."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from dszero.config.balance import largest_load
from dszero.config.memory import format_bytes
from dszero.state.optim.placement import Placement
from dszero.state.optim.sharding import Sharding, slots
from dszero.state.params.record import shape_of
from dszero.utils.dtypes import master_dtype

ADVICE = (
    "If it updates each tensor by itself, set optimizer_sharding='tensor', or 'elementwise' if each element by itself."
)


@dataclass(frozen=True, eq=False)
class OptimizerFootprint:
    name: str
    sharding: Sharding
    flat_slots: dict[Tensor, float]
    """The slots of the parameters whose state is in flat shards."""
    whole_bytes: dict[Tensor, int]
    """The bytes of state of the others."""

    @classmethod
    def of(cls, optimizer: Optimizer, sharding: Sharding) -> "OptimizerFootprint":
        counts = slots(optimizer)
        flat = {p: counts.get(p, 0) for p, _, is_flat in Placement(sharding).groups(optimizer) if is_flat}
        whole = {
            param: round(count * shape_of(param).numel() * master_dtype(param.dtype).itemsize)
            for param, count in counts.items()
            if param.requires_grad and param not in flat
        }
        return cls(type(optimizer).__name__, sharding, flat, whole)

    @property
    def total(self) -> int:
        """The bytes of state that are not in flat shards."""
        return sum(self.whole_bytes.values())

    def on_a_rank(self, here: Collection[Tensor], ranks: int) -> int:
        """Returns how much of `total` the fullest of `ranks` holds, which share the parameters `here`."""
        if self.sharding.way == "replicated":
            return self.total
        return largest_load(tuple((shape_of(p), size) for p, size in self.whole_bytes.items() if p in here), ranks)

    @property
    def advice(self) -> str | None:
        return ADVICE if self.sharding.finest is None else None

    def describe(self, held: int, gathered: int) -> str:
        """`held` is the result of `on_a_rank`, and `gathered` the bytes of all weights and gradients."""
        if self.sharding.way == "elementwise":
            return f"{self.name} is sharded elementwise: each rank steps its own flat shards"
        if self.sharding.way == "tensor":
            return (
                f"{self.name} is sharded by tensor: each has one owner rank, which holds at most about "
                f"{format_bytes(held)} of {format_bytes(self.total)} of state"
                + ". Its element-wise groups are in flat shards"
                * bool(self.flat_slots)
            )
        cause = {None: ", since its class is unknown", "replicated": ", since it couples its tensors"}
        return (
            f"{self.name} is replicated{cause.get(self.sharding.finest, '')}: each rank holds all of its state, about "
            f"{format_bytes(held)}, and all-gathers {format_bytes(gathered)} for each step. {self.advice or ''}"
        ).rstrip()
