"""Runs the step once more on the whole batch, with the recorded micro-batch outputs in place of its layers.

Small tensors are concatenated, and the step computes on them as on one device. A large tensor is a placeholder, whose
reductions are combined from the micro-batch results. So every value comes from the step's own code.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from dszero.errors import PipelineError
from dszero.frontends.trainer.micro_batches import rows
from dszero.frontends.trainer.micro_batches.reductions import Partial, combine
from dszero.frontends.trainer.micro_batches.tracing import (
    FROM_PYTHON,
    OBJECT,
    RANDOM,
    LayerResult,
    Naming,
    Record,
    Tag,
    Trace,
    numbers_in,
    opaque,
    operands,
    outline,
    results_of,
)
from dszero.parallel.pipeline.placeholder import Placeholder, placeholder_for

_RESHAPING = rows.VIEWS | {"getitem", "masked_select"}
_TAKING_SIZES = _RESHAPING | {
    "arange", "broadcast_to", "empty", "expand", "full", "narrow", "ones", "repeat", "repeat_interleave", "setitem",
    "split", "tensor_split", "zeros",
}  # fmt: skip
Dimensions = dict[int, int | None]
"""Maps the name of a layer's output to its batch dimension, or to None if it has none."""


class PooledInput(PipelineError):
    """A layer's input mixes rows across micro-batches, so it differs from the input on the whole batch."""


class WholeBatch(Naming):
    def __init__(
        self, batch: list[Any], constants: Iterable[Tensor], traces: Sequence[Trace], dimensions: Dimensions
    ) -> None:
        super().__init__(constants)
        self._traces = traces
        self._rows = sum(trace.rows for trace in traces)
        self._dimensions = dimensions
        self.alternatives: list[Dimensions] = []
        """Other candidates for the batch dimensions, where the micro-batch shapes are ambiguous."""
        self.ends_with_rows = False
        self.opaque: list[tuple[Tensor, Tensor]] = []
        """Each opaque term's actual value, and its value if it is the mean or sum that it was assumed to be."""
        self.terms: dict[int, tuple[Tensor, list[Partial]]] = {}
        """Sums and means of activations, as leaves of the autograd graph."""
        self.other_leaves: list[Tensor] = []
        """Other activations that require grad. The micro-batches computed no gradient for them."""
        self._replaced: dict[int, tuple[Tensor, Tensor]] = {}
        self._returned: dict[int, tuple[Tensor, Tensor]] = {}
        """Tensors returned by a layer or an in-place call, each with the tensor that replaces it from then on."""
        self.name_results(batch, "batch")

    def _records(self, name: int) -> list[Record]:
        """Returns each micro-batch's record of `name`, or an empty list if any micro-batch lacks one."""
        found = [trace.records[name] for trace in self._traces if name in trace.records]
        return found if len(found) == len(self._traces) else []

    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        given = [self.resolve(leaf) for leaf in leaves]
        if any(new is not old for new, old in zip(given, leaves, strict=True)):
            args, kwargs = tree_unflatten(given, structure)
        inputs = [(leaf, self._known(leaf) or Tag(0)) for leaf in operands(name, given)]
        call = self._name_of_call(name, [tag for _, tag in inputs])
        result = self._run(func, name, args, kwargs, call, [leaf for leaf, _ in inputs])
        outputs = results_of(name, args, result)
        mixes = any(rows.mixes(name, args, kwargs, source) for source in self._sources(inputs[:1]))
        made = [
            self._settle(leaf, hash((call, place)), name, inputs, numbers_in(given), leaf is result, mixes)
            if isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter)
            else leaf
            for place, leaf in enumerate(outputs)
        ]
        is_same = name == "setitem" or all(new is old for new, old in zip(made, outputs, strict=True))
        return result if is_same else tree_unflatten(made, tree_flatten(result)[1])

    def _run(self, func: Any, name: str, args: Any, kwargs: Any, call: int, inputs: list[Tensor]) -> Any:
        lacking = next((leaf for leaf in inputs if isinstance(leaf, Placeholder)), None)
        if lacking is None:
            return func(*args, **kwargs)
        try:
            if name != "data_ptr":  # A custom kernel would read from address 0.
                return func(*args, **kwargs)
        except PipelineError:
            records = self._records(hash((call, 0)))
            if records and name in _RESHAPING:  # A masked selection, whose size depends on the values.
                shape = (sum(record.shape[0] for record in records), *records[0].shape[1:])
                return placeholder_for(shape, records[0].dtype, records[0].device, lacking.origin)
        raise PipelineError(f"`{name}` needs {lacking.origin}")

    def _sources(self, operands: Iterable[tuple[Tensor, Tag]]) -> list[rows.Source]:
        return [
            rows.Source(leaf.shape, rows.dimension(leaf.shape, own), tag.runs, own[0].shape)
            for leaf, tag in operands
            if leaf.ndim and rows.grows(leaf, own := self._records(tag.name))
        ]

    def _settle(
        self,
        result: Tensor,
        name: int,
        operation: str,
        inputs: list[tuple[Tensor, Tag]],
        numbers: Any,
        is_alone: bool,
        mixes: bool,
    ) -> Tensor:
        """Tags a call's result, and fills in its values from the micro-batch records."""
        records = self._records(name)
        tags = [tag for _, tag in inputs]
        sources = self._sources(inputs)
        grows = bool(result.ndim) and rows.grows(result, records)
        is_drawn = grows and (bool(RANDOM.search(operation)) or operation in FROM_PYTHON)
        takes_sizes = is_drawn or operation in _TAKING_SIZES or operation.startswith("new_")
        is_drawn = is_drawn and not (operation in FROM_PYTHON and not inputs and rows.counts_up(result, records))
        differs = mixes or any(tag.is_global for tag in tags)
        differs |= not takes_sizes and any(record.numbers != numbers for record in records)
        is_reduced = bool(sources and records) and not grows and not operation.startswith("new_")
        runs = rows.runs_after(operation, sources, result.shape, rows.dimension(result.shape, records)) if grows else 1
        runs *= is_reduced or all(tag.runs for tag in tags)
        is_activation = operation == "randperm" or any(tag.is_activation for tag in tags)
        # Indexing one row of a batch tensor is not pooling: code does that when all rows are equal.
        is_pooled = mixes or (is_reduced and (is_activation or operation != "getitem"))
        is_pooled |= any(tag.is_pooled for tag in tags)
        tag = Tag(name, self._scope, is_activation, is_global=differs or is_reduced, is_pooled=is_pooled, runs=runs)
        if is_reduced and is_alone and not differs and (parts := _partials(records, inputs[0][0], result)):
            result = self._reduced(result, name, parts, is_activation and records[0].trains)
        elif operation == "randperm" and grows:  # The indices are local to each micro-batch.
            result = placeholder_for(result.shape, result.dtype, result.device, "a permutation of each micro-batch")
        elif grows and not differs and runs and (is_drawn or isinstance(result, Placeholder)):
            joined = self._joined(records, result.shape, runs, f"the result of `{operation}`")
            if not any(result is leaf for leaf, _ in inputs):
                result = joined
            elif isinstance(result, Placeholder) and not isinstance(joined, Placeholder):
                self._returned[id(result)] = (result, joined)
                self._tags[joined] = tag
            elif not isinstance(joined, Placeholder):
                result.detach().copy_(joined.detach())
        elif isinstance(result, Placeholder) and (is_reduced or mixes):
            result.origin = f"`{operation}` over a tensor that is too large to keep"
        self._tags[result] = tag
        return result

    def _reduced(self, result: Tensor, name: int, parts: list[Partial], trains: bool) -> Tensor:
        value = combine(parts) if isinstance(result, Placeholder) else result
        if not trains:
            return value
        leaf = value.detach().requires_grad_()
        if parts[0].is_linear:
            self.terms[name] = leaf, parts
        else:
            self.other_leaves.append(leaf)
        return leaf.clone()

    def _joined(self, records: list[Record], shape: Sequence[int], runs: int, origin: str) -> Tensor:
        first = records[0]
        if not runs or len(records) < len(self._traces) or any(record.value is None for record in records):
            cause = "is too large to keep" if runs else "has its rows in an unknown order"
            return placeholder_for(tuple(shape), first.dtype, first.device, f"{origin}, which {cause}")
        if torch.Size(shape) != first.shape or not first.shape.numel():
            value = rows.concatenated(records, shape, runs)
        elif first.dtype.is_floating_point:  # It has no batch dimension.
            shares = zip(records, self._traces, strict=True)
            value = sum(record.value * (trace.rows / self._rows) for record, trace in shares)  # type: ignore[operator,assignment,misc]
        else:
            value = first.value  # type: ignore[assignment]
        if first.trains and torch.is_grad_enabled():
            self.other_leaves.append(value.requires_grad_())
        return value.clone()

    def resolve(self, value: Any) -> Any:
        """Replaces a tensor created outside the step, such as numpy noise, by the values the micro-batches saw."""
        value = self._latest(value)
        if not isinstance(value, Tensor):
            return value
        if (tag := self._known(value)) is not None:
            return self._with_opaque_term(value, opaque(tag.name)) if torch.is_grad_enabled() else value
        if id(value) not in self._replaced:
            name = self._new_name("outside")
            own = self._from_outside(value, name)
            self._tags[own] = Tag(name, self._scope, is_activation=value.grad_fn is not None)
            self._replaced[id(value)] = value, own
        return self._replaced[id(value)][1]

    def _from_outside(self, value: Tensor, name: int) -> Tensor:
        if not (records := self._records(name)):
            return value
        origin = "a tensor from outside the step"
        addresses = {record.origin.data_ptr() if record.origin is not None else None for record in records}
        if records[0].partial and not value.ndim and (len(addresses) > 1 or records[0].trains):
            return self._scalar(name, records)
        if records[-1].source() is value and records[0].source() is not value:  # A layer cached its latest tensor.
            return self._with_rows(name, list(self._traces), [], origin)[0]
        if records[0].trains or (rows.grows(value, records) and not rows.counts_up(value, records)):
            return self._joined(records, value.shape, 1, origin)
        return value

    def _with_opaque_term(self, value: Tensor, name: int) -> Tensor:
        if not (records := self._records(name)):
            return value
        if isinstance(value, Placeholder) or any(record.shape != value.shape for record in records):
            raise PipelineError("an autograd function or a metric gives a result that is no mean over the rows")
        parts = [record.partial for record in records if record.partial]
        self.opaque.append((value.detach().clone(), combine(parts)))
        term = self._reduced(value, name, parts, trains=True)
        self._returned[id(value)] = (value, term)
        self._tags[term] = Tag(name, self._scope, True, is_global=True)
        return term

    def _latest(self, value: Any) -> Any:
        while id(value) in self._returned:
            value = self._returned[id(value)][1]
        return value

    def _scalar(self, name: int, records: list[Record]) -> Tensor:
        parts = [record.partial for record in records if record.partial]
        first = records[0]
        return self._reduced(placeholder_for((), first.dtype, first.device, ""), name, parts, first.trains)

    def has_called(self, layer: str) -> bool:
        """Returns whether any micro-batch made the upcoming call of this layer."""
        return any(hash((layer, self._seen[layer] + 1)) in trace.layers for trace in self._traces)

    def call_layer(self, name: str, run: Callable[[], Any], arguments: Any, is_recurrent: bool) -> Any:
        with self.paused():
            passed = [self._latest(leaf) for leaf in tree_leaves(arguments)]
            given = [(leaf, self._known(leaf) or Tag(0)) for leaf in passed if isinstance(leaf, Tensor)]
        if given and given[0][1].is_pooled:
            raise PooledInput(f"a row of the input of {name} depends on rows of other micro-batches")
        call = self._enter_layer(name)
        having = [trace for trace in self._traces if call in trace.layers]
        first = having[0].layers[call]
        if first.is_traced:
            result = run()
            self.ends_with_rows = bool(self._sources(given))
        else:
            with self.paused():
                has_rows = not first.given or first.given != outline(arguments)  # False for a position embedding.
                sources = self._sources(given) if has_rows else None
                self.ends_with_rows = False
                leaves = self._other_leaves(name, [trace.layers[call] for trace in having], run)
                for place, record in enumerate(first.leaves):
                    if isinstance(record, Record):
                        if is_recurrent and place and len(record.shape) == 3:  # RNN state: (layers, batch, hidden).
                            self._dimensions[hash((call, place))] = 1
                        leaves[place] = self._layer_result(hash((call, place)), name, having, sources)
                        if record.argument is not None:
                            self._returned[id(passed[record.argument])] = passed[record.argument], leaves[place]
                result = tree_unflatten(leaves, first.structure)
        self._scope = call, "after"
        return result

    def _other_leaves(self, layer: str, results: list[LayerResult], run: Callable[[], Any]) -> list[Any]:
        """Returns the leaves of a layer's output. The caller still has to fill in the tensors."""
        if any(result.structure != results[0].structure for result in results):
            raise PipelineError(f"{layer} returns other entries for each micro-batch")
        leaves = list(results[0].leaves)
        if any(leaf is OBJECT for leaf in leaves):  # Only the layer can build it. Its tensors come from the records.
            made = tree_leaves(run())
            leaves = [new if old is OBJECT else old for old, new in zip(leaves, made, strict=True)]
        for place, leaf in enumerate(results[0].leaves):
            if not isinstance(leaf, Record) and any(result.leaves[place] != leaf for result in results):
                leaves[place] = placeholder_for((), torch.float32, torch.device("cpu"), _of_each(layer))
        return leaves

    def _layer_result(self, name: int, layer: str, having: list[Trace], sources: list[rows.Source] | None) -> Tensor:
        having = [trace for trace in having if name in trace.records]
        records = [trace.records[name] for trace in having]
        runs = 1
        first = records[0]
        if len(having) == len(self._traces) and all(record.partial for record in records):
            result = self._scalar(name, records)
        elif sources is None:
            result = self._joined(records, first.shape, 1, f"the result of {layer}")
        elif not (first.dtype.is_floating_point or any(record.shape for record in records)):  # E.g. a count.
            result = placeholder_for((), first.dtype, first.device, _of_each(layer))
        else:
            result, runs = self._with_rows(name, having, sources, f"the result of {layer}")
            self.ends_with_rows |= result.shape != first.shape
        self._tags[result] = Tag(name, is_activation=True, runs=runs)
        return result

    def _with_rows(self, name: int, having: list[Trace], sources: list[rows.Source], origin: str) -> tuple[Tensor, int]:
        """Returns a layer's output for the whole batch, and its `Tag.runs`."""
        records = [trace.records[name] for trace in having]
        counts = [trace.rows for trace in having]
        shape = list(records[0].shape)
        runs = 1
        if any(len(record.shape) != len(shape) for record in records):
            raise PipelineError("a layer's result has other dimensions for each micro-batch")
        possible = rows.possible_dimensions([record.shape for record in records], counts, sources)
        known = self._dimensions.get(name, possible[0])
        dim = known if known in possible else possible[0]
        self.alternatives += [{name: other} for other in possible if other != dim]
        if dim is not None:
            shape[dim] = sum(record.shape[dim] for record in records) * self._rows // sum(counts)
            runs = rows.runs_after("layer", sources[:1], shape, dim)
        return self._joined(records, shape, runs, origin), runs


def _of_each(layer: str) -> str:
    return f"a value that {layer} returns for each micro-batch"


def _partials(records: list[Record], reduced: Tensor, result: Tensor) -> list[Partial]:
    """Returns the partial results, provided that the reduction covered exactly the micro-batches' elements."""
    parts = [record.partial for record in records if record.partial and record.shape == result.shape]
    return parts if len(parts) == len(records) and sum(part.size for part in parts) == reduced.numel() else []
