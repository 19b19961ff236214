"""The memory estimates for one model on one machine, shown as a table or as a dict."""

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
    adapt: Callable[[Choice], Choice | None] = lambda choice: choice
    """Function that applies the user's fixed settings to a choice, or returns None to rule it out."""
    nvme_path: str | None = None

    @property
    def candidates(self) -> list[Estimate]:
        """The estimates, from the fastest choice to the one that needs the least memory."""
        allowed = dict.fromkeys(filter(None, map(self.adapt, choices(self.profile, self.machine.devices))))
        return [estimate(self.profile, choice, self.machine) for choice in allowed]

    @property
    def best(self) -> Estimate | None:
        """The fastest candidate that fits, if any."""
        return next((each for each in self.candidates if each.fits), None)

    def require_best(self) -> Estimate:
        if (best := self.best) is not None:
            return best
        devices = self.machine.devices
        size = format_bytes(self.machine.device)
        counts = (count for count in (devices * 2**power for power in range(1, 17)) if count <= _MOST_DEVICES)
        enough = next((count for count in counts if self._on(count).best), None)
        if enough is not None:
            fewest = next(
                n for n in range(enough // 2 + 1, enough + 1) if n % self.profile.neighbours == 0 and self._on(n).best
            )
            fix = f"{fewest} such devices would do."
        else:
            fix = self._on(_MOST_DEVICES)._shortage()
        raise ConfigError(f"The model fits under no settings on {devices} device{'s' * (devices > 1)} of {size}. {fix}")

    def _shortage(self) -> str:
        leanest = min(self.candidates, key=lambda each: each.device, default=None)
        if leanest is None:
            return "No stage goes with the optimizer, the callbacks and the other settings. Name one, to see why."
        needs = (
            f"{format_bytes(size)} on the {at}" for at in ("device", "host", "disk") if (size := getattr(leanest, at))
        )
        return f"No number of them would: a rank needs {', '.join(needs)}. Use a smaller batch, or larger devices."

    def _overrides(self, choice: Choice) -> list[str]:
        """Returns the Hydra overrides. `nvme_path` must be set exactly when used, and ??? marks it as required."""
        needs_change = choice.swaps != bool(self.nvme_path)
        return [
            *choice.overrides(),
            *[f"strategy.offload.nvme_path={'???' if choice.swaps else 'null'}"] * needs_change,
        ]

    def _on(self, devices: int) -> "MemoryPlan":
        return dataclasses.replace(self, machine=dataclasses.replace(self.machine, devices=devices))

    def as_dict(self) -> dict[str, Any]:
        best = self.best
        return {
            "parameters": self.profile.parameters,
            "machine": vars(self.machine),
            "candidates": [
                {**vars(each), "choice": each.choice.arguments(), "overrides": self._overrides(each.choice)}
                for each in self.candidates
            ],
            "overrides": best and self._overrides(best.choice),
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
        machine = self.machine
        best = self.best
        of = " of a rank's shard" * bool(self.profile.elsewhere)
        head = (
            f"{self.profile.parameters:,} parameters{of} on {machine.devices} device{'s' * (machine.devices > 1)} of "
            f"{format_bytes(machine.device)}. Sizes are a rank's, and offload is of the optimizer/the weights."
        )
        advice = [f"The fastest that fits: {' '.join(self._overrides(best.choice))}"] if best else []
        return "\n".join([head, "", *table, "", *self.notes, *advice]).rstrip()
