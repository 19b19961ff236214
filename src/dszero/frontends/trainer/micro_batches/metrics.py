"""Keeps torchmetrics state correct on every pipeline stage, although only the last stage sees predictions."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torchmetrics import Metric
from torchmetrics.aggregation import BaseAggregator
from torchmetrics.wrappers import Running

from dszero.errors import PipelineError
from dszero.frontends.trainer.micro_batches.tracing import Naming, Trace
from dszero.frontends.trainer.micro_batches.whole_batch import WholeBatch
from dszero.utils.batches import merge
from dszero.utils.patching import replaced

Changes = dict[str, dict[str, Any]]
Call = tuple[str, int]
"""A metric's name, and the number of the update within one pass through the step."""
_UPDATING = ("forward", "update")
_COUNTED = ("_update_count", "_forward_cache", "_num_vals_seen")


class Metrics:
    """Updates metrics per micro-batch, but aggregators (which may take a reduced value) in the whole-batch pass."""

    def __init__(self, module: nn.Module, has_own_state: bool) -> None:
        """With `has_own_state` it updates copies of the state, since the step may run several times."""
        self._module = module
        self._has_own_state = has_own_state
        self._blanks: dict[str, Metric] = {}
        self._copies: dict[Call, Metric] = {}
        """Metric copies that accumulate all micro-batches, since a batch's value is not the mean of theirs."""
        self.by_name: dict[str, Metric] = {}
        self._is_in_metric = False
        self._saved: dict[int, tuple[nn.Module, dict[str, Any]]] = {}

    def begin_batch(self, is_split: bool) -> None:
        self.by_name = dict(_named_metrics(self._module))
        self._before = {name: (each._update_count, _lengths(each)) for name, each in self.by_name.items()}
        self._returned: dict[Call, list[tuple[Any, int]]] = {}
        self._values: dict[Call, Any] = {}
        self._updated: set[str] = set()
        self._emptied: set[str] = set()
        self.deferred: list[Callable[[], Any]] = []
        """Metric calls that the micro-batches leave to the whole-batch pass."""
        for name, metric in self.by_name.items() if is_split else ():
            if type(self._blanks.get(name)) is not type(metric) and (_aggregates(metric) or not _is_wrapper(metric)):
                self._blanks[name] = _blank_copy(metric)
                self._copies = {}
        for each in self._copies.values():
            each.reset()
        distinct = {id(each): each for each in self.by_name.values()}  # A metric's hash changes with its state.
        self._own = [(each, _state_of(each)) for each in distinct.values() if self._has_own_state]

    @contextmanager
    def in_own_state(self) -> Iterator[None]:
        def swap() -> None:
            for metric, state in self._own:
                current = {key: vars(metric)[key] for key in state}
                vars(metric).update(state)
                state.update(current)

        swap()
        try:
            yield
        finally:
            swap()

    @contextmanager
    def _routed(self, call: Callable[..., Any], naming: Naming) -> Iterator[None]:
        """Routes metric methods through `call`, which also gets the metric's update count so far in this pass."""
        counts: Counter[str] = Counter()

        def routed(name: str, method: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._is_in_metric:
                return original(*args, **kwargs)
            self._is_in_metric = True
            counts[name] += method in _UPDATING
            try:
                with naming.paused():
                    return call((name, counts[name]), method, original, args, kwargs)
            finally:
                self._is_in_metric = False

        with ExitStack() as scope:
            for name, metric in self.by_name.items():
                for method in (*_UPDATING, "compute", "reset"):
                    replacement = functools.partial(routed, name, method, getattr(metric, method))
                    scope.enter_context(replaced(metric, method, replacement))
            yield

    def _copy(self, call: Call) -> Metric:
        if call not in self._copies:
            self._copies[call] = copy.deepcopy(self._blanks[call[0]])
        return self._copies[call]

    def on_micro_batch(self, trace: Trace, is_in_layer: Callable[[], bool]) -> Any:
        closed: set[str] = set()

        def reset(name: str, count: int, original: Any) -> None:
            if count:
                closed.add(name)
                self.deferred.append(original)
            elif name not in self._updated:
                self._emptied.add(name)
                original()

        def call(key: Call, method: str, original: Any, args: Any, kwargs: Any) -> Any:
            (name, count) = key
            metric = self.by_name[key[0]]
            if method == "reset":
                return reset(name, count, original)
            if name in closed:
                raise PipelineError(f"The step uses {name} again after its reset. Take a metric for each use.")
            plain_args, plain_kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
            self._updated.update([name] * (method in _UPDATING))
            if not _aggregates(metric) or is_in_layer():
                result = original(*args, **kwargs)
                if method == "forward":
                    self._returned.setdefault(key, []).append(
                        (tree_map_only(Tensor, Tensor.detach, result), trace.rows)
                    )
                if method == "forward" and not _is_wrapper(metric):
                    self._copy(key).update(*plain_args, **plain_kwargs)
            elif method == "compute" and not count:
                result = original()
            else:
                for tensor in (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)):
                    trace.use(tensor, in_full=True)
                self.deferred += [functools.partial(original, *plain_args, **plain_kwargs)] * (method in _UPDATING)
                result = getattr(self._copy(key), method)(*plain_args, **plain_kwargs)
            trace.name_metric(result, (key, method))
            return result

        return self._routed(call, trace)

    def end_micro_batches(self) -> None:
        for key, returned in self._returned.items():
            metric = self.by_name[key[0]]
            (values, rows) = zip(*returned, strict=True)
            self._values[key] = _mean(values, rows) if _is_wrapper(metric) else self._copies[key].compute()
            metric._forward_cache = self._values[key]

    def on_whole_batch(self, whole: WholeBatch) -> Any:
        def call(key: Call, method: str, original: Any, args: Any, kwargs: Any) -> Any:
            metric = self.by_name[key[0]]
            result = self._values.get(key) if method == "forward" else None
            if method == "compute" or (key[1] if method == "reset" else _aggregates(metric)):
                for each in metric.modules():
                    self._saved.setdefault(id(each), (each, _state_of(each)))
                args, kwargs = tree_map_only(Tensor, lambda each: whole.resolve(each).detach(), (args, kwargs))
                self._emptied.update([key[0]] * (method == "reset"))
                result = original(*args, **kwargs)
            whole.name_results(result, (key, method), is_activation=True, is_global=True)
            return result

        return self._routed(call, whole)

    @contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """Restores the metrics' state if the whole-batch pass raises."""
        self._saved = {}
        try:
            yield
        except Exception:
            for metric, state in self._saved.values():
                vars(metric).update(state)
            raise

    def changes(self) -> Changes:
        changed: Changes = {}
        for name, metric in self.by_name.items():
            count, lengths = self._before[name]
            if metric._update_count != count or name in self._updated:
                kept = lengths if metric._update_count > count and name not in self._emptied else {}
                keys = (*metric._defaults, *_COUNTED)
                changed[name] = {key: getattr(metric, key) for key in keys if hasattr(metric, key)}
                for key in _lengths(metric):  # List states grow all epoch, so send only the new items.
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


def _aggregates(metric: Metric) -> bool:
    return isinstance(metric.base_metric if isinstance(metric, Running) else metric, BaseAggregator)


def _state_of(metric: nn.Module) -> dict[str, Any]:
    own = {key: value for key, value in vars(metric).items() if not callable(value)}
    return {key: value.clone() if isinstance(value, Tensor) else copy.copy(value) for key, value in own.items()}


def _blank_copy(metric: Metric) -> Metric:
    parts = [each for each in metric.modules() if isinstance(each, Metric)]
    held = [getattr(each, key) for each in parts for key in (*each._defaults, "_forward_cache", "_computed")]
    without_graphs = {id(each): each.detach().clone() for each in tree_leaves(held) if isinstance(each, Tensor)}
    blank = copy.deepcopy(metric, without_graphs)
    blank.sync_on_compute = blank._to_sync = metric.dist_sync_on_step
    for each in blank.modules():
        if isinstance(each, BaseAggregator):  # A mean over an empty micro-batch is NaN.
            each.nan_strategy = "ignore"
    blank.reset()
    return blank


def _mean(values: Sequence[Any], rows: Sequence[int]) -> Any:
    """Averages the micro-batch results of a wrapper metric, which has no state of its own to copy."""
    columns, structure = zip(*map(tree_flatten, values), strict=True)
    return tree_unflatten([merge(column, rows) for column in zip(*columns, strict=True)], structure[0])


def _named_metrics(module: nn.Module) -> Iterator[tuple[str, Metric]]:
    roots = {"": module}
    for name, value in vars(module).items():
        if type(value) is dict and name != "_modules":  # For example, a dict with one metric per dataset.
            roots.update({f"{name}[{key}]": each for key, each in value.items() if isinstance(each, nn.Module)})
    for prefix, root in roots.items():
        yield from ((name, each) for name, each in root.named_modules(prefix=prefix) if isinstance(each, Metric))


def _lengths(metric: Metric) -> dict[str, int]:
    return {key: len(getattr(metric, key)) for key, default in metric._defaults.items() if isinstance(default, list)}
