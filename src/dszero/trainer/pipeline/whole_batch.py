"""Runs the step once more, on the whole batch, with the micro-batches' records in the place of its layers.

Small tensors are joined, and the step computes on them as on one device. A large one is a placeholder, whose reductions
are combined from the micro-batches' results. So the step's own code gives each number, and none needs interpreting.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from dszero.engine.pipeline.placeholder import Placeholder, placeholder_for
from dszero.errors import PipelineError
from dszero.trainer.pipeline.reductions import Partial, combine
from dszero.trainer.pipeline.tracing import (
    FROM_PYTHON,
    RANDOM,
    Naming,
    Record,
    Tag,
    Trace,
    numbers_in,
    operands,
    outline,
    results_of,
)

_RESHAPING = {"flatten", "getitem", "masked_select", "reshape", "reshape_as", "unflatten", "view", "view_as"}
_TAKING_SIZES = _RESHAPING | {
    "arange", "broadcast_to", "empty", "expand", "full", "narrow", "ones", "repeat", "repeat_interleave", "setitem",
    "split", "zeros",
}  # fmt: skip


class WholeBatch(Naming):
    def __init__(self, batch: list[Any], constants: Iterable[Tensor], traces: Sequence[Trace]) -> None:
        super().__init__(constants)
        self._traces, self._rows = traces, sum(trace.rows for trace in traces)
        self.terms: dict[int, tuple[Tensor, list[Partial]]] = {}
        """The sums and means of activations, as leaves of the graph."""
        self.other_leaves: list[Tensor] = []
        """The other activations that train. The micro-batches have had no gradient for them."""
        self._replaced: dict[int, tuple[Tensor, Tensor]] = {}
        self._returned: dict[int, tuple[Tensor, Tensor]] = {}
        """Arguments that a layer has returned, with the results that stand for them from then on."""
        self.name_results(batch, "batch")

    def _records(self, name: int) -> list[Record]:
        """One for each micro-batch, or none."""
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
        made = [
            self._settle(leaf, hash((call, place)), name, inputs, numbers_in(given), leaf is result)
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
            if name != "data_ptr":  # A kernel of the user's own would read from address 0.
                return func(*args, **kwargs)
        except PipelineError:
            records = self._records(hash((call, 0)))
            if records and name in _RESHAPING:  # A selection by a mask, whose size only the values tell.
                shape = (sum(record.shape[0] for record in records), *records[0].shape[1:])
                return placeholder_for(shape, records[0].dtype, records[0].device, lacking.origin)
        raise PipelineError(f"`{name}` needs {lacking.origin}")

    def _settle(
        self, result: Tensor, name: int, operation: str, inputs: list[tuple[Tensor, Tag]], numbers: Any, is_alone: bool
    ) -> Tensor:
        """Tag a call's result, and give it the values that the records have for it."""
        records, tags = self._records(name), [tag for _, tag in inputs]
        is_random, grows = bool(RANDOM.search(operation)), _grows(result, records)
        with_rows = [(leaf, own) for leaf, tag in inputs if _grows(leaf, own := self._records(tag.name))]
        is_drawn = grows and (is_random or operation in FROM_PYTHON)
        takes_sizes = is_drawn or operation in _TAKING_SIZES or operation.startswith("new_")
        differs = any(tag.is_global for tag in tags)
        differs |= not takes_sizes and any(record.numbers != numbers for record in records)
        is_reduced = bool(with_rows and records) and not grows and not operation.startswith("new_")
        is_ordered = all(tag.is_ordered for tag in tags)
        if isinstance(result, Placeholder) and grows:
            is_ordered &= all(_keeps_order(operation, *each, result, records) for each in with_rows)
        is_activation = operation == "randperm" or any(tag.is_activation for tag in tags)
        tag = Tag(
            name, self._scope, is_activation, is_global=differs or is_reduced, is_ordered=is_ordered or is_reduced
        )
        is_in_place = any(result is leaf for leaf, _ in inputs)
        if is_reduced and is_alone and not differs and (parts := _partials(records, inputs[0][0], result)):
            result = self._reduced(result, name, parts, is_activation and records[0].trains)
        elif operation == "randperm" and grows:  # Each micro-batch's indices are its own.
            result = placeholder_for(result.shape, result.dtype, result.device, "a permutation of each micro-batch")
        elif grows and not differs and is_ordered and (is_drawn or isinstance(result, Placeholder)):
            if not is_in_place:
                result = self._joined(records, result.shape, f"the result of `{operation}`, which is too large to keep")
            elif not isinstance(result, Placeholder) and all(record.value is not None for record in records):
                result.detach().copy_(_concatenated(records, result.shape))
        elif isinstance(result, Placeholder) and is_reduced:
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

    def _joined(self, records: list[Record], shape: Sequence[int], origin: str) -> Tensor:
        first = records[0]
        if len(records) < len(self._traces) or any(record.value is None for record in records):
            return placeholder_for(tuple(shape), first.dtype, first.device, origin)
        if torch.Size(shape) != first.shape:
            value = _concatenated(records, shape)
        elif first.dtype.is_floating_point:  # It has no rows.
            shares = zip(records, self._traces, strict=True)
            value = sum(record.value * (trace.rows / self._rows) for record, trace in shares)  # type: ignore[operator,assignment,misc]
        else:
            value = first.value  # type: ignore[assignment]
        if first.trains and torch.is_grad_enabled():
            self.other_leaves.append(value.requires_grad_())
        return value.clone()

    def resolve(self, value: Any) -> Any:
        """A tensor that no call of the step has made, such as noise from numpy, is what the micro-batches had."""
        value = self._latest(value)
        if not isinstance(value, Tensor) or self._known(value) is not None:
            return value
        if id(value) not in self._replaced:
            name = self._new_name("outside")
            records, own = self._records(name), value
            addresses = {record.origin.data_ptr() if record.origin is not None else None for record in records}
            if records and (_grows(value, records) or len(addresses) > 1 or records[0].trains):
                if records[0].partial and not value.ndim:
                    own = self._scalar(name, records)
                elif _grows(value, records) or records[0].trains:
                    own = self._joined(records, value.shape, "a tensor from outside the step that is too large to keep")
            self._tags[own] = Tag(name, self._scope, is_activation=value.grad_fn is not None)
            self._replaced[id(value)] = value, own
        return self._replaced[id(value)][1]

    def _latest(self, value: Any) -> Any:
        while id(value) in self._returned:
            value = self._returned[id(value)][1]
        return value

    def _scalar(self, name: int, records: list[Record]) -> Tensor:
        parts = [record.partial for record in records if record.partial]
        first = records[0]
        return self._reduced(placeholder_for((), first.dtype, first.device, ""), name, parts, first.trains)

    def has_called(self, layer: str) -> bool:
        """Whether any micro-batch has made the call of this layer that comes next."""
        return any(hash((layer, self._seen[layer] + 1)) in trace.layers for trace in self._traces)

    def call_layer(self, name: str, run: Callable[[], Any], arguments: Any) -> Any:
        call = self._enter_layer(name)
        having = [trace for trace in self._traces if call in trace.layers]
        first = having[0].layers[call]
        if first.is_traced:
            result = run()
        else:
            with self.paused():
                tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
                has_rows = not first.given or first.given != outline(arguments)  # Not so an embedding of positions.
                given = tensors if has_rows else None
                leaves = [
                    self._layer_result(hash((call, place)), name, having, given) if isinstance(leaf, Record) else leaf
                    for place, leaf in enumerate(first.leaves)
                ]
                passed = [self._latest(leaf) for leaf in tree_leaves(arguments)]
                for record, leaf in zip(first.leaves, leaves, strict=True):
                    if isinstance(record, Record) and record.argument is not None:
                        self._returned[id(passed[record.argument])] = passed[record.argument], leaf
                result = tree_unflatten(leaves, first.structure)
        self._scope = call, "after"
        return result

    def _layer_result(self, name: int, layer: str, having: list[Trace], given: list[Tensor] | None) -> Tensor:
        having = [trace for trace in having if name in trace.records]
        records, is_complete = [trace.records[name] for trace in having], len(having) == len(self._traces)
        if is_complete and all(record.partial for record in records):
            result = self._scalar(name, records)
        else:
            shape = list(records[0].shape)
            if given is not None and (dimension := self._dimension_of_rows(records, having, given)) is not None:
                total = sum(record.shape[dimension] for record in records)
                shape[dimension] = total * self._rows // sum(trace.rows for trace in having)
            result = self._joined(records, shape, f"the result of {layer}, which is too large to keep")
        self._tags[result] = Tag(name, is_activation=True)
        return result

    def _dimension_of_rows(self, records: list[Record], having: list[Trace], given: list[Tensor]) -> int | None:
        """Micro-batches of different sizes show it. Else the rows are where the layer got them, or as early as fits."""
        shape, rows = records[0].shape, having[0].rows
        if any(len(record.shape) != len(shape) for record in records):
            raise PipelineError("a layer's result has other dimensions for each micro-batch")
        differing = [dim for dim in range(len(shape)) if len({record.shape[dim] for record in records}) > 1]
        if differing or len({trace.rows for trace in having}) > 1:
            return next(iter(differing), None)
        for tensor in given:
            own = self._records((self._known(tensor) or Tag(0)).name)
            if _grows(tensor, own) and shape[: (dim := _dimension(tensor.shape, own)) + 1] == own[0].shape[: dim + 1]:
                return dim
        return shape.index(rows) if rows in shape else 0 if shape and shape[0] % rows == 0 else None


def _grows(tensor: Tensor, records: list[Record]) -> bool:
    """Whether the micro-batches' tensors are parts of this one."""
    if not records or all(record.shape == tensor.shape for record in records):
        return False
    return tensor.numel() == sum(record.shape.numel() for record in records)


def _dimension(shape: Sequence[int], records: list[Record]) -> int:
    """Along which the parts lie. A micro-batch of one row may have lost it by `squeeze`."""
    parts = [record.shape for record in records if len(record.shape) == len(shape)]
    return next((dim for dim, size in enumerate(shape) if any(part[dim] != size for part in parts)), 0)


def _concatenated(records: list[Record], shape: Sequence[int]) -> Tensor:
    ahead = torch.Size(shape[: _dimension(shape, records)]).numel()
    return torch.cat([record.value.reshape(ahead, -1) for record in records], 1).view(shape)  # type: ignore[union-attr]


def _keeps_order(operation: str, before: Tensor, parts: list[Record], after: Tensor, records: list[Record]) -> bool:
    old, new = _dimension(before.shape, parts), _dimension(after.shape, records)
    return before.shape[old] == after.shape[new] or (old == 0 and operation in _RESHAPING)


def _partials(records: list[Record], reduced: Tensor, result: Tensor) -> list[Partial]:
    """Those of a reduction that has taken exactly the micro-batches' elements."""
    parts = [record.partial for record in records if record.partial and record.shape == result.shape]
    return parts if len(parts) == len(records) and sum(part.size for part in parts) == reduced.numel() else []
