"""Collects a step's `self.log` calls over its micro-batches, and repeats each once, on every stage."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

from dszero.engine.pipeline.placeholder import Placeholder
from dszero.errors import PipelineError
from dszero.trainer.pipeline.combining import Reduced, Term, combine
from dszero.trainer.pipeline.metrics import Metrics

_SIGNATURE = inspect.signature(LightningModule.log)
Key = tuple[str, int]
"""A name, and how often the step has logged it before."""


@dataclass
class Entry:
    options: dict[str, Any]
    value: Any = None
    metric: str | None = None
    """The metric that was itself logged."""
    origin: str | None = None
    """Where the value comes from, if this stage had a placeholder for it."""


class Logs:
    def __init__(self, metrics: Metrics, rows: Sequence[int]) -> None:
        self._metrics, self._rows = metrics, rows
        self._calls: dict[Key, dict[int, tuple[Entry, str | None]]] = {}

    def note(self, index: int, as_scalar: Callable[[Any], Any], *args: Any, **kwargs: Any) -> None:
        options = _SIGNATURE.bind(None, *args, **kwargs).arguments
        _, name, value = (options.pop(key) for key in ("self", "name", "value"))
        if options.get("sync_dist_group") is not None:
            raise PipelineError(f"self.log({name!r}): a pipeline reduces over its replicas. Remove sync_dist_group.")
        entry = Entry(options)
        if isinstance(value, Placeholder):
            entry.origin = value.origin
        elif isinstance(value, Metric):
            entry.metric = next((key for key, each in self._metrics.by_name.items() if each is value), None)
        else:
            entry.value = as_scalar(value)
        repeats = sum(index in calls for (other, _), calls in self._calls.items() if other == name)
        self._calls.setdefault((name, repeats), {})[index] = entry, self._metrics.that_gave(value)

    def entries(self) -> dict[Key, Entry]:
        return {key: self._for_the_batch(calls) for key, calls in self._calls.items()}

    def _for_the_batch(self, calls: dict[int, tuple[Entry, str | None]]) -> Entry:
        entries, rows = [entry for entry, _ in calls.values()], [self._rows[index] for index in calls]
        first, source = next(iter(calls.values()))
        options, values = dict(first.options), [entry.value for entry in entries]
        sizes = [entry.options.get("batch_size") for entry in entries]
        if all(isinstance(size, Number | Tensor) for size in sizes):
            sizes = list(map(int, sizes))  # type: ignore[arg-type]
            options["batch_size"] = sizes[0] if set(sizes) == {sum(self._rows)} else sum(sizes)
            if len(set(sizes)) > 1 and sizes != rows:  # It counts something else, such as tokens.
                values = [_over(value, size) for value, size in zip(values, sizes, strict=True)]
        if source is not None:
            return Entry(options, self._metrics.by_name[source]._forward_cache)
        if not all(isinstance(value, Reduced) for value in values):  # Lightning will say what is wrong with it.
            return Entry(options, first.value, first.metric, first.origin)
        reduction = options.get("reduce_fx", "mean")
        return Entry(options, combine(values, rows, getattr(reduction, "__name__", reduction)))


def _over(value: Any, count: Any) -> Any:
    return Reduced(value.value, value.terms or (Term("mean", count),)) if isinstance(value, Reduced) else value


def repeat_logs(module: LightningModule, metrics: Metrics, of_stages: Sequence[Mapping[Key, Entry]]) -> None:
    """A value is that of the last stage that had one."""
    entries: dict[Key, Entry] = {}
    for own in of_stages:
        entries.update({key: entry for key, entry in own.items() if entry.origin is None or key not in entries})
    for (name, _), entry in entries.items():
        if entry.origin is not None:
            raise PipelineError(
                f"self.log({name!r}) logs a value from {entry.origin}, after the stage that has it has left the step. "
                "Log it before the next layer is called, or pass it from layer to layer in a tuple."
            )
        module.log(name, metrics.by_name[entry.metric] if entry.metric else entry.value, **entry.options)
