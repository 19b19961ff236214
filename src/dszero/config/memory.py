"""How many bytes of model state a run holds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StateBytes:
    weights: int
    gradients: int
    optimizer: int
    """The optimizer's state, and the fp32 master copies of half-precision weights."""

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer

    def on_a_rank(self, stage: int, ranks: int) -> "StateBytes":
        """Each stage shards one more kind."""
        return StateBytes(
            weights=self.weights // (ranks if stage >= 3 else 1),
            gradients=self.gradients // (ranks if stage >= 2 else 1),
            optimizer=self.optimizer // (ranks if stage >= 1 else 1),
        )


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
