"""Keeps torchmetrics right on every stage, though only the last one sees predictions."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torchmetrics import Metric

Changes = dict[str, dict[str, Any]]
_COUNTED = ("_update_count", "_forward_cache")


class Metrics:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._twins: dict[str, Metric] = {}
        self.by_name: dict[str, Metric] = {}

    @contextmanager
    def watching(self, is_split: bool) -> Iterator[None]:
        """The scope of one batch."""
        self.by_name = dict(_named_metrics(self._module))
        self._before = {name: (each._update_count, _lengths(each)) for name, each in self.by_name.items()}
        self._called: dict[str, Metric] = {}
        for twin in self._twins.values():
            twin.reset()
        with ExitStack() as scope:
            for name, metric in self.by_name.items() if is_split else ():
                if not any(isinstance(child, Metric) for child in metric.children()):
                    scope.enter_context(metric.register_forward_hook(self._repeater(name), with_kwargs=True))
            yield
        for name, twin in self._called.items():
            self.by_name[name]._forward_cache = twin.compute()

    def _repeater(self, name: str) -> Any:
        """A metric's value for the batch is no mean of those for its parts, so a twin sees all of them."""

        def repeat(metric: Metric, args: Any, kwargs: Any, _: Any) -> None:
            if type(self._twins.get(name)) is not type(metric):
                held = [getattr(metric, key) for key in (*metric._defaults, "_forward_cache", "_computed")]
                without_graphs = {
                    id(each): each.detach().clone() for each in tree_leaves(held) if isinstance(each, Tensor)
                }
                self._twins[name] = twin = copy.deepcopy(metric, without_graphs)
                twin.reset()
                twin.sync_on_compute = twin._to_sync = metric.dist_sync_on_step
            with torch.no_grad():
                args, kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
                self._called.setdefault(name, self._twins[name]).update(*args, **kwargs)

        return repeat

    def that_gave(self, value: Any) -> str | None:
        """The metric whose call has just returned `value`."""
        return next((name for name in self._called if self.by_name[name]._forward_cache is value), None)

    def changes(self) -> Changes:
        changed: Changes = {}
        for name, metric in self.by_name.items():
            count, lengths = self._before[name]
            if metric._update_count != count:
                kept = lengths if metric._update_count > count else {}
                changed[name] = {key: getattr(metric, key) for key in (*metric._defaults, *_COUNTED)}
                for key in _lengths(metric):  # A list grows all through an epoch.
                    changed[name][key] = kept.get(key, 0), getattr(metric, key)[kept.get(key, 0) :]
        return changed

    def apply(self, changed: Changes) -> None:
        for name, state in changed.items():
            metric = self.by_name[name]
            metric._computed = None
            for key, value in state.items():
                is_list = isinstance(metric._defaults.get(key), list)
                setattr(metric, key, getattr(metric, key)[: value[0]] + value[1] if is_list else value)


def _named_metrics(module: nn.Module) -> Iterator[tuple[str, Metric]]:
    roots = {"": module}
    for name, value in vars(module).items():
        if type(value) is dict and name != "_modules":  # Such as one with a metric for each data set.
            roots.update({f"{name}[{key}]": each for key, each in value.items() if isinstance(each, nn.Module)})
    for prefix, root in roots.items():
        yield from ((name, each) for name, each in root.named_modules(prefix=prefix) if isinstance(each, Metric))


def _lengths(metric: Metric) -> dict[str, int]:
    return {key: len(getattr(metric, key)) for key, default in metric._defaults.items() if isinstance(default, list)}
