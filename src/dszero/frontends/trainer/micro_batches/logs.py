"""Collects a step's `self.log` calls over the micro-batches, and replays each call once on every pipeline stage."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from dszero.errors import PipelineError
from dszero.frontends.trainer.micro_batches.metrics import Metrics
from dszero.namespaces import LightningModule
from dszero.parallel.pipeline.placeholder import Placeholder
from dszero.utils.batches import merge

_SIGNATURE = inspect.signature(LightningModule.log)
Key = tuple[str, int]
"""A logged name, and the number of times the step has already logged it."""


@dataclass
class Entry:
    options: dict[str, Any]
    value: Any = None
    metric: str | None = None
    """Name of the `Metric`, if the metric object itself was logged."""
    origin: str | None = None
    """Origin of the value, if this stage only had a placeholder for it."""


class Logs:
    """Records the `self.log` calls of one pass through the step."""

    def __init__(self, metrics: Metrics, prepare: Callable[[Any], Any]) -> None:
        self._metrics = metrics
        self._prepare = prepare
        self.entries: dict[Key, Entry] = {}
        self.in_layers: set[Key] = set()
        self.is_in_layer = False

    def note(self, *args: Any, **kwargs: Any) -> None:
        options = _SIGNATURE.bind(None, *args, **kwargs).arguments
        _, name, value = (options.pop(key) for key in ("self", "name", "value"))
        if options.get("sync_dist_group") is not None:
            raise PipelineError(
                f"self.log({name!r}): a pipeline reduces over its data-parallel ranks. Remove sync_dist_group."
            )
        entry = Entry(options)
        value = self._prepare(value)
        if isinstance(value, Placeholder):
            entry.origin = value.origin
        elif isinstance(value, Metric):
            entry.metric = next((key for key, each in self._metrics.by_name.items() if each is value), None)
        else:
            entry.value = value
        key = name, sum(other == name for other, _ in self.entries)
        self.entries[key] = entry
        self.in_layers.update([key] * self.is_in_layer)


def merge_logs(passes: Sequence[Logs], weights: Sequence[float], reduction: str | None = None) -> dict[Key, Entry]:
    """Reduces each value over the micro-batches by `reduction`, or by default as Lightning reduces over batches."""
    merged = {}
    for key in dict.fromkeys(key for logs in passes for key in logs.entries):
        having = [
            (logs.entries[key], weight) for logs, weight in zip(passes, weights, strict=True) if key in logs.entries
        ]
        entries = [entry for entry, _ in having]
        first = having[0][0]
        options = dict(first.options)
        own = first.options.get("reduce_fx", "mean")
        if options.get("batch_size") is not None:
            options["batch_size"] = sum(int(entry.options["batch_size"]) for entry in entries)
        values = [entry.value.squeeze() if isinstance(entry.value, Tensor) else entry.value for entry in entries]
        value = merge(values, [weight for _, weight in having], reduction or getattr(own, "__name__", own))
        merged[key] = Entry(options, value, first.metric, first.origin)
    return merged


def repeat_logs(module: LightningModule, metrics: Metrics, of_stages: Sequence[Mapping[Key, Entry]]) -> None:
    """Replays the logs on this rank. Each value comes from the last stage that computed it."""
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
