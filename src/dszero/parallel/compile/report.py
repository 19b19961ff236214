"""Collects and formats a run's compilation statistics."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dszero.config.memory import format_bytes


class Compilations:
    """Counts one run's compilations, as differences in Dynamo's process-wide counters around dszero's calls."""

    def __init__(self) -> None:
        self.graphs = 0
        self.seconds = 0.0
        self.breaks: Counter[str] = Counter()
        """Number of graph breaks per cause."""

    @contextmanager
    def counting(self) -> Iterator[None]:
        from torch._dynamo.utils import calculate_time_spent, counters

        graphs = counters["stats"]["unique_graphs"]
        breaks = counters["graph_break"].copy()
        seconds = calculate_time_spent()["total_wall_time"]
        yield
        self.graphs += max(counters["stats"]["unique_graphs"] - graphs, 0)
        self.seconds += max(calculate_time_spent()["total_wall_time"] - seconds, 0)
        for cause, count in (counters["graph_break"] - breaks).items():
            self.breaks[_short(cause)] += count


def _short(cause: str) -> str:
    headline, *rest = [line.strip() for line in cause.strip().splitlines()]
    detail = next((line.partition(": ")[2] for line in rest if line.startswith("Explanation: ")), "")
    return f"{headline}: {detail}"[:200] if detail else headline


def describe(report: dict[str, Any]) -> Iterator[str]:
    graphs = report["graphs"]
    breaks = report["breaks"]
    yield (
        f"dszero: compiled {graphs} graph{'s' * (graphs != 1)} with {breaks} break{'s' * (breaks != 1)} "
        f"in {report['seconds']:.1f} s"
    )
    yield from (f"break ({count}x): {cause}" for cause, count in report["causes"].items())
    if report.get("reductions_inside") or report.get("reductions_outside"):
        yield "{reductions_inside} gradients reduced inside graphs, {reductions_outside} outside".format(**report)
    if "offload_budget" in report:
        sizes = {name: format_bytes(size) for name, size in report.items() if name.startswith("offload_")}
        yield (
            "optimizer state: {offload_moved} moved, {offload_kept} kept, beside a peak of {offload_peak} in a "
            "budget of {offload_budget}"
        ).format(**sizes)
