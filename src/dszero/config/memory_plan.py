"""The estimates for one model on one machine, as a table or as data."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dszero.config.estimates import Choice, Estimate, Machine, Profile, choices, estimate
from dszero.config.memory import format_bytes
from dszero.errors import ConfigError

_MOST_DEVICES = 2**16
_SIZES = ("weights", "gradients", "optimizer", "activations", "buffers", "device", "host", "disk", "communicated")


@dataclass(frozen=True)
class MemoryPlan:
    profile: Profile
    machine: Machine
    notes: tuple[str, ...] = ()
    allows: Callable[[Choice], bool] = lambda _: True

    @property
    def candidates(self) -> list[Estimate]:
        """From the fastest to the leanest."""
        allowed = filter(self.allows, choices(self.profile, self.machine.devices))
        return [estimate(self.profile, choice, self.machine) for choice in allowed]

    @property
    def best(self) -> Estimate | None:
        """The first that fits."""
        return next((each for each in self.candidates if each.fits), None)

    def require_best(self) -> Estimate:
        if (best := self.best) is not None:
            return best
        devices, size = self.machine.devices, format_bytes(self.machine.device)
        counts = (count for count in (devices * 2**power for power in range(1, 17)) if count <= _MOST_DEVICES)
        enough = next((count for count in counts if self._on(count).best), None)
        if enough is not None:
            fewest = next(n for n in range(enough // 2 + 1, enough + 1) if self._on(n).best)
            fix = f"{fewest} such devices would do."
        else:
            least = min((each.device for each in self._on(_MOST_DEVICES).candidates), default=0)
            fix = (
                f"No number of them would: a rank needs {format_bytes(least)}. Use a smaller batch, or larger devices."
            )
        raise ConfigError(f"The model fits under no settings on {devices} device{'s' * (devices > 1)} of {size}. {fix}")

    def _on(self, devices: int) -> "MemoryPlan":
        return dataclasses.replace(self, machine=dataclasses.replace(self.machine, devices=devices))

    def as_dict(self) -> dict[str, Any]:
        best = self.best
        return {
            "parameters": self.profile.parameters,
            "machine": vars(self.machine),
            "candidates": [
                {**vars(each), "choice": each.choice.arguments(), "overrides": each.choice.overrides()}
                for each in self.candidates
            ],
            "overrides": best and best.choice.overrides(),
            "notes": list(self.notes),
        }

    def __str__(self) -> str:
        rows = [["fits", "stage", "offload", "checkpointing", "pipeline", *_SIZES]]
        for each in self.candidates:
            choice = each.choice
            offload = "/".join(place for place in (choice.optimizer, choice.parameters) if place != "none")
            settings = [
                choice.stage,
                offload,
                "yes" * choice.activation_checkpointing,
                str(choice.stages) * (choice.stages > 1),
            ]
            sizes = [format_bytes(size) if (size := getattr(each, name)) else "" for name in _SIZES]
            rows.append(["yes" if each.fits else "no", *(str(cell) or "-" for cell in (*settings, *sizes))])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
        machine, best = self.machine, self.best
        head = (
            f"{self.profile.parameters:,} parameters on {machine.devices} device{'s' * (machine.devices > 1)} of "
            f"{format_bytes(machine.device)}. Sizes are a rank's, and offload is of the optimizer/the weights."
        )
        advice = [f"The fastest that fits: {' '.join(best.choice.overrides())}"] if best else []
        return "\n".join([head, "", *table, "", *self.notes, *advice]).rstrip()
