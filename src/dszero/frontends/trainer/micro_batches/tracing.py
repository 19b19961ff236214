"""Records what a step computes outside its layers on one micro-batch, for use in the whole-batch pass.

Both passes name a tensor by the operations that produced it, so names match wherever the step takes the same path.
"""

import dataclasses
import re
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from dszero.frontends.trainer.micro_batches.reductions import Partial, includes_first_dimension, partial_of
from dszero.parallel.pipeline.audit import uncompiled
from dszero.parallel.pipeline.placeholder import PLAIN, Placeholder

MOST_KEPT = 2**20
"""Most elements that a tensor may have on the whole batch and still be recorded. Larger ones keep only reductions."""
RANDOM = re.compile(r"rand|dropout|bernoulli|multinomial|gumbel|poisson|rrelu|dirichlet|^(normal|uniform|exponential)$")
FROM_PYTHON = {"tensor", "as_tensor", "asarray", "new_tensor"}
_WITHOUT_VALUES = {
    "device", "dim", "dtype", "element_size", "grad", "grad_fn", "hash", "is_contiguous", "is_cpu", "is_cuda",
    "is_floating_point", "is_nested", "layout", "len", "ndim", "nelement", "numel", "register_hook", "requires_grad",
    "retain_grad", "shape", "size", "stride",
}  # fmt: skip
_READS = {"array", "numpy", "tolist"}
_REARRANGING = re.compile(r"getitem|view|reshape|flatten|squeeze|permute|transpose|swap|movedim|unbind|^m?[tT]$")
OBJECT = object()


@dataclass
class Record:
    """Describes one tensor of one micro-batch."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    trains: bool
    numbers: tuple[Any, ...] = ()
    """Python numbers among the arguments of the call that produced the tensor."""
    value: Tensor | None = None
    partial: Partial | None = None
    origin: Any = None
    """The tensor itself, if it is small and was created outside the step. Used to detect constants."""
    source: Callable[[], Tensor | None] = lambda: None
    """Weak reference to a tensor that was created outside the step."""
    argument: int | None = None
    """Index of the argument that a layer returned as its output, as identity and in-place layers do."""


@dataclass(frozen=True)
class Tag:
    name: int
    scope: Hashable = None
    is_activation: bool = False
    """Whether the tensor depends on a layer's output."""
    terms: frozenset[int] = field(default_factory=frozenset)
    """Micro-batch pass only: names of the `Trace.terms` that the tensor depends on."""
    is_stacked: bool = False
    """Micro-batch pass only: whether dimension 0 comes from `stack`, and so is not the batch dimension."""
    is_global: bool = False
    """Whole-batch pass only: whether no micro-batch computed the tensor's values."""
    is_pooled: bool = False
    """Whole-batch pass only: whether the tensor is global because a row depends on other rows."""
    runs: int = 1
    """Whole-batch pass only: how many times the rows repeat along the batch dimension, such as 2 for `cat([a, b])`.
    0 if the order of the rows is unknown."""


@dataclass
class LayerResult:
    structure: TreeSpec
    leaves: list[Any]
    """The flattened output, with a `Record` for each tensor and `OBJECT` for anything that may contain one."""
    is_traced: bool
    """Whether the layer reduces over the batch itself, so that the whole-batch pass must run it."""
    given: list[Any] | None
    """The `outline` of the layer's arguments."""


class Naming(TorchFunctionMode, ABC):
    """Names tensors in the same way for the micro-batch pass and the whole-batch pass."""

    def __init__(self, constants: Iterable[Tensor]) -> None:
        super().__init__()
        self._tags = WeakIdKeyDictionary()
        self._seen: Counter[Hashable] = Counter()
        self._scope: Hashable = None
        self._closed: set[Hashable] = set()
        self._constants = set(map(id, constants))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = (getattr(func.__self__, "__name__", "") if name == "__get__" else name).strip("_")
        return func(*args, **(kwargs or {})) if name in _WITHOUT_VALUES else self._call(func, name, args, kwargs or {})

    @abstractmethod
    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def _new_name(self, *path: Hashable) -> int:
        self._seen[key := (self._scope, *path)] += 1
        return hash((key, self._seen[key]))

    def _name_of_call(self, operation: str, tags: list[Tag]) -> int:
        """Names a call by its activation operands if it has any, so that branches on batch data do not rename it."""
        activations = [tag for tag in tags if tag.is_activation]
        return self._new_name(operation, *(tag.name for tag in activations or tags))

    def _known(self, tensor: Tensor) -> Tag | None:
        if isinstance(tensor, nn.Parameter) or id(tensor) in self._constants:
            return Tag(0)
        tag = self._tags.get(tensor)
        return None if tag is None or tag.scope in self._closed else tag

    def _enter_layer(self, name: str) -> int:
        self._seen[name] += 1
        self._scope = call = hash((name, self._seen[name]))
        return call

    def name_results(self, value: Any, label: Hashable, **traits: Any) -> None:
        """Names the tensors in `value`, which come from code that is not traced."""
        for place, leaf in enumerate(leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)):
            self._tags[leaf] = Tag(hash((label, place)), **traits)

    @contextmanager
    def paused(self) -> Iterator[None]:
        with _pop_mode_temporarily() if _get_current_function_mode() is self else nullcontext():
            yield


def opaque(name: int) -> int:
    """Returns the name of a loss term whose graph was built untraced, by an autograd function or a metric."""
    return hash((name, "opaque"))


def is_cache(value: Any) -> bool:
    """Returns whether `value` is a Hugging Face KV cache, which covers only one stage's layers."""
    return type(value).__module__ == "transformers.cache_utils"


def numbers_in(leaves: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(repr(leaf) for leaf in leaves if isinstance(leaf, int | float))


def operands(name: str, leaves: list[Any]) -> list[Tensor]:
    """Returns the tensors whose values the call reads. `x.to(y)` takes only the dtype and device from `y`."""
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)][: 1 if name in ("to", "type_as") else None]


def outline(arguments: Any) -> list[Any] | None:
    """Returns the arguments' shapes and plain values, or None if any other object (which may have rows) is there."""
    leaves = tree_leaves(arguments)
    if all(isinstance(leaf, (Tensor, *PLAIN)) and not getattr(leaf, "is_nested", False) for leaf in leaves):
        return [leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return None


def results_of(name: str, args: Any, result: Any) -> list[Any]:
    return [args[0]] if name == "setitem" else tree_leaves(result)


class Trace(Naming):
    """Traces one micro-batch, which has `rows` of the batch's `total` rows."""

    def __init__(self, batch: list[Any], constants: Iterable[Tensor], rows: int, total: int) -> None:
        super().__init__(constants)
        self.rows = rows
        self._most_kept = MOST_KEPT * rows / total
        self.records: dict[int, Record] = {}
        self.layers: dict[int, LayerResult] = {}
        self.terms: dict[int, tuple[GradientEdge, Partial]] = {}
        """Sums and means of activations, from which the loss may be built."""
        self._scalars: set[int] = set()
        self._of_metrics: set[int] = set()
        self.name_results(batch, "batch")
        for leaf in batch:
            if isinstance(leaf, Tensor):
                self.records[self._tags[leaf].name] = _record(leaf)

    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        leaves = tree_leaves((args, kwargs))
        tags = [self.use(leaf, in_full=name in _READS) for leaf in operands(name, leaves)]
        result = func(*args, **kwargs)
        call = self._name_of_call(name, tags)
        is_activation = name == "randperm" or any(tag.is_activation for tag in tags)
        terms = frozenset[int]().union(*(tag.terms for tag in tags))
        for place, leaf in enumerate(results_of(name, args, result)):
            if not isinstance(leaf, Tensor) or isinstance(leaf, nn.Parameter):
                continue
            tag = Tag(hash((call, place)), self._scope, is_activation, terms, _is_stacked(name, args, kwargs, tags))
            self.records[tag.name] = record = _record(leaf, numbers_in(leaves))
            if is_activation or name in FROM_PYTHON or RANDOM.search(name):
                self._keep(record, leaf)
            if leaf is result and not isinstance(leaf, Placeholder):
                tag = self._note_reduction(tag, partial_of(func, name, args, kwargs, leaf), args, kwargs)
            self._tags[leaf] = tag
        return result

    def _note_reduction(self, tag: Tag, partial: Partial | None, args: Any, kwargs: dict[str, Any]) -> Tag:
        if partial is None:
            return tag
        self.records[tag.name].partial = partial.detached()
        if not (tag.is_activation and partial.is_linear and partial.value.requires_grad):
            return tag
        if partial.is_loss_function:  # Its input has a batch dimension, so earlier reductions are not loss terms.
            for earlier in tag.terms:
                self.terms.pop(earlier, None)
        elif tag.terms or not includes_first_dimension(args, kwargs):
            return tag
        elif tag.is_stacked and partial.value.ndim:
            return dataclasses.replace(tag, is_stacked=False)
        return self._as_term(tag, partial)

    def _as_term(self, tag: Tag, partial: Partial) -> Tag:
        # Clone, since the step may later change the tensor in place, as `loss += ...` does.
        self.terms[tag.name] = (
            get_gradient_edge(partial.value),
            dataclasses.replace(partial, value=partial.value.clone()),
        )
        return dataclasses.replace(tag, terms=frozenset([tag.name]))

    def use(self, tensor: Tensor, in_full: bool = False) -> Tag:
        """Records that the step reads `tensor`. With `in_full`, its values are kept regardless of size."""
        tag = self._known(tensor)
        if tag is None:
            tag = Tag(self._new_name("outside"), self._scope, is_activation=tensor.grad_fn is not None)
            self.records[tag.name] = _record(tensor)
            self.records[tag.name].origin = tensor.detach() if tensor.numel() <= self._most_kept else None
            self.records[tag.name].source = weakref.ref(tensor)
            self._scalars.update([tag.name] * (not tensor.ndim))
            self._keep(self.records[tag.name], tensor)
        if (record := self.records.get(tag.name)) and record.value is None and (tag.is_activation or in_full):
            self._keep(record, tensor, in_full)
        if tag.name in self._scalars and tensor.is_floating_point() and not isinstance(tensor, Placeholder):
            self._scalars.remove(tag.name)
            # A layer reduced it in untraced code. By contract it is a mean over the rows.
            partial = Partial("mean", tensor, self.rows, float(self.rows))
            self.records[tag.name].partial = partial.detached()
            tag = self._as_term(tag, partial) if tag.is_activation and tensor.requires_grad else tag
        if tag.is_activation and tensor.grad_fn is not None and torch.is_grad_enabled():
            tag = self._note_opaque(tag, tensor)
        if tag.name:
            self._tags[tensor] = tag
        return tag

    def _note_opaque(self, tag: Tag, tensor: Tensor) -> Tag:
        """Treats an untraced result as a batch mean, unless its reduction was seen. Checked on the whole batch."""
        record = self.records.get(tag.name)
        if tag.name not in self._of_metrics and (record is None or record.trains or tensor.ndim):
            return tag
        seen = record.partial if record and record.partial and record.partial.is_linear else None
        partial = dataclasses.replace(seen or Partial("mean", tensor, self.rows, float(self.rows)), value=tensor)
        tag = Tag(opaque(tag.name), self._scope, is_activation=True)
        self.records[tag.name] = dataclasses.replace(_record(tensor), partial=partial.detached())
        return self._as_term(tag, partial)

    def name_metric(self, result: Any, label: Hashable) -> None:
        self.name_results(result, label, is_activation=True)
        self._of_metrics.update(self._tags[leaf].name for leaf in tree_leaves(result) if isinstance(leaf, Tensor))

    def _keep(self, record: Record, tensor: Tensor, in_full: bool = False) -> None:
        is_dense = not isinstance(tensor, Placeholder) and tensor.layout == torch.strided and not tensor.is_nested
        if is_dense and (in_full or tensor.numel() <= self._most_kept):
            record.value = tensor.detach().clone()

    def call_layer(self, name: str, run: Callable[[], Any], arguments: Any, is_last: bool) -> Any:
        """Runs a layer. Only the last one is traced, since it may compute the loss and tracing is slow."""
        call = self._enter_layer(name)
        earlier = set(self.terms)
        with uncompiled() if is_last else self.paused():
            result = run()
        with self.paused():
            leaves, structure = tree_flatten(result)
            is_traced = is_last and any(
                not (each.ndim if isinstance(each, Tensor) else each is None) for each in leaves
            )
            self._scope = call, "after"
            if not is_traced:
                self._closed.add(call)
                self.terms = {
                    key: term for key, term in self.terms.items() if key in earlier and not term[1].value.ndim
                }
                given = {id(leaf): place for place, leaf in enumerate(tree_leaves(arguments))}
                leaves = [self._as_root(leaf, hash((call, place)), given) for place, leaf in enumerate(leaves)]
            self.layers[call] = LayerResult(structure, [] if is_traced else leaves, is_traced, outline(arguments))
        return result

    def _as_root(self, leaf: Any, name: int, arguments: dict[int, int]) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf if isinstance(leaf, PLAIN) else None if is_cache(leaf) else OBJECT
        self._tags[leaf] = Tag(name, self._scope, is_activation=True)
        self._scalars.update([name] * (not leaf.ndim))
        self.records[name] = dataclasses.replace(_record(leaf), argument=arguments.get(id(leaf)))
        return self.records[name]


def _is_stacked(name: str, args: Any, kwargs: dict[str, Any], tags: list[Tag]) -> bool:
    if name != "stack":
        return any(tag.is_stacked for tag in tags) and not _REARRANGING.search(name)
    parts = args[0] if args else kwargs["tensors"]
    dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
    return dim == 0 and parts[0].ndim > 0


def _record(tensor: Tensor, numbers: tuple[Any, ...] = ()) -> Record:
    shape = torch.Size() if tensor.is_nested else tensor.shape
    return Record(shape, tensor.dtype, tensor.device, tensor.requires_grad, numbers)
