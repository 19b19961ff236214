"""Keeps torchmetrics right on every stage, though only the last one sees predictions."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torchmetrics import Metric
from torchmetrics.aggregation import BaseAggregator

from dszero.engine.patching import method_replaced
from dszero.trainer.pipeline.batches import merge
from dszero.trainer.pipeline.tracing import Trace
from dszero.trainer.pipeline.whole_batch import WholeBatch

Changes = dict[str, dict[str, Any]]
_COUNTED = ("_update_count", "_forward_cache")


class Metrics:
    """The micro-batches update a metric. An aggregator, which may be fed a reduced value, waits for the whole batch."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._copies: dict[str, Metric] = {}
        """A metric's value for the batch is no mean of those for its parts, so a copy sees all of them."""
        self.by_name: dict[str, Metric] = {}
        self._is_in_metric = False

    def begin_batch(self, is_split: bool) -> None:
        self.by_name = dict(_named_metrics(self._module))
        self._before = {name: (each._update_count, _lengths(each)) for name, each in self.by_name.items()}
        self._returned: dict[str, list[tuple[Any, int]]] = {}
        self.deferred: list[Callable[[], Any]] = []
        for name, metric in self.by_name.items() if is_split else ():
            if not _is_wrapper(metric):
                if type(self._copies.get(name)) is not type(metric):
                    self._copies[name] = _blank_copy(metric)
                self._copies[name].reset()

    @contextmanager
    def _routed(self, call: Callable[..., Any]) -> Iterator[None]:
        with ExitStack() as scope:
            for name, metric in self.by_name.items():
                for method in ("forward", "update"):
                    routed = functools.partial(self._call, call, name, method, getattr(metric, method))
                    scope.enter_context(method_replaced(metric, method, routed))
            yield

    def _call(self, call: Any, name: str, method: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_metric:
            return original(*args, **kwargs)
        self._is_in_metric = True
        try:
            return call(name, method, original, args, kwargs)
        finally:
            self._is_in_metric = False

    def on_micro_batch(self, trace: Trace, is_in_layer: Callable[[], bool]) -> Any:
        def call(name: str, method: str, original: Any, args: Any, kwargs: Any) -> Any:
            with trace.paused():
                plain_args, plain_kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
                if isinstance(self.by_name[name], BaseAggregator) and not is_in_layer():
                    for tensor in (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)):
                        trace.use(tensor, in_full=True)
                    self.deferred.append(functools.partial(original, *plain_args, **plain_kwargs))
                    result = getattr(self._copies[name], method)(*plain_args, **plain_kwargs)
                else:
                    result = original(*args, **kwargs)
                    if method == "forward":
                        self._returned.setdefault(name, []).append(
                            (tree_map_only(Tensor, Tensor.detach, result), trace.rows)
                        )
                    if method == "forward" and name in self._copies:
                        self._copies[name].update(*plain_args, **plain_kwargs)
                trace.name_results(result, name)
                return result

        return self._routed(call)

    def end_micro_batches(self) -> None:
        for name, returned in self._returned.items():
            values, rows = zip(*returned, strict=True)
            self.by_name[name]._forward_cache = (
                self._copies[name].compute() if name in self._copies else _mean(values, rows)
            )

    def on_whole_batch(self, whole: WholeBatch) -> Any:
        def call(name: str, method: str, original: Any, args: Any, kwargs: Any) -> Any:
            with whole.paused():
                if isinstance(self.by_name[name], BaseAggregator):
                    args, kwargs = tree_map_only(Tensor, lambda each: whole.resolve(each).detach(), (args, kwargs))
                    self.deferred.clear()
                    result = original(*args, **kwargs)
                else:
                    result = self.by_name[name]._forward_cache if method == "forward" else None
                whole.name_results(result, name, is_global=True)
                return result

        return self._routed(call)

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


def _is_wrapper(metric: Metric) -> bool:
    return any(isinstance(each, Metric) for each in metric.modules() if each is not metric)


def _blank_copy(metric: Metric) -> Metric:
    held = [getattr(metric, key) for key in (*metric._defaults, "_forward_cache", "_computed")]
    without_graphs = {id(each): each.detach().clone() for each in tree_leaves(held) if isinstance(each, Tensor)}
    blank = copy.deepcopy(metric, without_graphs)
    blank.sync_on_compute = blank._to_sync = metric.dist_sync_on_step
    return blank


def _mean(values: Sequence[Any], rows: Sequence[int]) -> Any:
    """For a wrapper, which has no state of its own to copy."""
    columns, structure = zip(*map(tree_flatten, values), strict=True)
    return tree_unflatten([merge(column, rows) for column in zip(*columns, strict=True)], structure[0])


def _named_metrics(module: nn.Module) -> Iterator[tuple[str, Metric]]:
    roots = {"": module}
    for name, value in vars(module).items():
        if type(value) is dict and name != "_modules":  # Such as one with a metric for each data set.
            roots.update({f"{name}[{key}]": each for key, each in value.items() if isinstance(each, nn.Module)})
    for prefix, root in roots.items():
        yield from ((name, each) for name, each in root.named_modules(prefix=prefix) if isinstance(each, Metric))


def _lengths(metric: Metric) -> dict[str, int]:
    return {key: len(getattr(metric, key)) for key, default in metric._defaults.items() if isinstance(default, list)}
