"""The result of `dszero.verify`."""

from dataclasses import dataclass


def limit_for(quantity: str, tolerance: float) -> float:
    """Returns the error limit. It is looser for updates, which are small relative to the weights' rounding error."""
    return tolerance**0.5 if quantity == "update" else tolerance


@dataclass(frozen=True)
class Difference:
    step: int
    """Optimizer step, counted from 1. Step 0 is the weights before training."""
    quantity: str
    """One of "batch", "loss", "gradient norm", "weight", "update", "buffer" and "steps"."""
    parameter: str | None
    error: float


@dataclass(frozen=True)
class Verification:
    """The comparison's result, which is the same on every rank. It is truthy if the runs agree."""

    steps: int
    tolerance: float
    errors: dict[str, float]
    """The largest error in each of "loss", "gradient norm", "weight", "update" and "buffer"."""
    first_difference: Difference | None
    left_out: int
    """Number of weight elements that were not compared, because one of their gradients was only rounding noise."""

    @property
    def agrees(self) -> bool:
        return self.first_difference is None

    def __bool__(self) -> bool:
        return self.agrees

    def __str__(self) -> str:
        lines = [f"dszero against DDP, over {self.steps} steps, with a tolerance of {self.tolerance:g}:"]
        for quantity, error in self.errors.items():
            verdict = "agrees" if error <= limit_for(quantity, self.tolerance) else "DIFFERS"
            lines.append(f"  {quantity:<14}{verdict:<8}(error {error:.1e})")
        if self.left_out:
            lines.append(f"  {self.left_out} weights are left out, whose gradient was rounding noise")
        return "\n".join([*lines, self._verdict()])

    def _verdict(self) -> str:
        first = self.first_difference
        if first is None:
            return "The runs agree."
        if first.quantity == "steps":
            return f"The runs differ at step {first.step}: one took a batch or a step that the other did not."
        if first.quantity == "batch":
            return f"The runs got different batches at step {first.step}. Make the loader follow Lightning's seed."
        what = f"the {first.quantity}" + (f" of {first.parameter}" if first.parameter else "")
        return f"The runs first differ at step {first.step}, in {what}, by {first.error:.1e}."
