"""Counts, parses and formats the bytes of model state."""

import math
import operator
import re
from dataclasses import dataclass
from typing import Any

_UNITS = {
    "": 1,
    **{f"{prefix}{i}": base**power for power, prefix in enumerate("kmgt", 1) for i, base in (("", 1000), ("i", 1024))},
}
_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt]i?)?b)?\s*", re.ASCII | re.IGNORECASE)
_BANDWIDTH = re.compile(r"\s*(\d{1,20}(?:\.\d+)?)\s*((?:[kKMGT]i?)?)(B|b|bit)(?:/s|ps)\s*", re.ASCII)


@dataclass(frozen=True)
class StateBytes:
    weights: int
    gradients: int
    optimizer: int
    """The optimizer's state, and the fp32 master copies of half-precision weights."""

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer

    def __add__(self, other: "StateBytes") -> "StateBytes":
        return StateBytes(*map(operator.add, vars(self).values(), vars(other).values()))

    def __sub__(self, other: "StateBytes") -> "StateBytes":
        return StateBytes(*map(operator.sub, vars(self).values(), vars(other).values()))

    def scaled(self, factor: float) -> "StateBytes":
        return StateBytes(*(int(size * factor) for size in vars(self).values()))

    def by_place(self, optimizer: str, parameters: str) -> dict[str, "StateBytes"]:
        """Splits the state among "device", "host" and "disk", under these offload settings."""
        place = {"cpu": "host", "nvme": "disk"}
        locations = {
            "weights": place.get(parameters, "device"),
            "gradients": "host" if optimizer in place else "device",
            "optimizer": place.get(optimizer, "device"),
        }
        return {
            each: StateBytes(**{kind: getattr(self, kind) * (location == each) for kind, location in locations.items()})
            for each in ("device", "host", "disk")
        }

    def on_a_rank(self, stage: int, ranks: int) -> "StateBytes":
        """Returns the per-rank bytes at a ZeRO stage: 1 shards optimizer state, 2 also gradients, 3 also weights."""
        return StateBytes(
            weights=self.weights // (ranks if stage >= 3 else 1),
            gradients=self.gradients // (ranks if stage >= 2 else 1),
            optimizer=self.optimizer // (ranks if stage >= 1 else 1),
        )


def parse_bytes(value: Any) -> int | None:
    """Parses a number or text such as "60GiB" or "1.5 TB" into bytes. Returns None for anything else."""
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        return int(float(match[1]) * _UNITS[(match[2] or "").lower()])
    return int(value) if type(value) in (int, float) and 0 <= value < math.inf else None


def parse_bandwidth(value: Any) -> float | None:
    """Parses bytes a second, or text such as "300GB/s", "100Gb/s" or "3.2 Tbit/s". Returns None for anything else."""
    if isinstance(value, str) and (match := _BANDWIDTH.fullmatch(value)):
        return float(match[1]) * _UNITS[match[2].lower()] / (1 if match[3] == "B" else 8) or None
    return None if isinstance(value, str) else parse_number(value)


def parse_number(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 < value < math.inf else None


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
