"""Splits a batch by its rows, and joins what a step returns for each part."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import is_dataclass_instance, is_namedtuple
from torch import Tensor

from dszero.errors import PipelineError, some
from dszero.trainer.pipeline.combining import Reduced, combine

_ARRAYS = (Tensor, np.ndarray)


def rows_of(batch: Any, is_split: bool) -> int:
    """The length that the batch's tensors share. One of length 1 is for every row, as in broadcasting."""
    leaves = _leaves(batch)
    lengths = {len(leaf) for leaf in leaves if isinstance(leaf, _ARRAYS) and leaf.ndim}
    lengths = lengths or {len(leaf) for leaf in leaves if isinstance(leaf, list | tuple)}
    if is_split and (not lengths or len(lengths - {1}) > 1):
        found = f"its tensors have {some(map(str, sorted(lengths)))} rows" if lengths else "it shows no tensors"
        raise PipelineError(
            f"A pipeline splits a {type(batch).__name__} batch along the first dimension, but {found}. Use tensors "
            "of one length in tuples, lists, dicts or dataclasses, or set pipeline.micro_batches=1."
        )
    return max(lengths | {1})


def split(batch: Any, bounds: Sequence[int]) -> list[Any]:
    def part(node: Any, rows: slice) -> Any:
        if (children := _children(node)) is not None:
            return _rebuilt(node, [part(child, rows) for child in children])
        has_rows = isinstance(node, list | tuple) or (isinstance(node, _ARRAYS) and node.ndim)
        return node[rows] if has_rows and len(node) == bounds[-1] else node

    return [batch] if len(bounds) == 2 else [part(batch, slice(*pair)) for pair in itertools.pairwise(bounds)]


def join(outputs: Sequence[Any], rows: Sequence[int]) -> Any:
    """Rows are put end to end, and each scalar becomes the whole batch's."""
    if not all(isinstance(each, Reduced) for each in outputs):  # Those of one row may have lost its dimension.
        outputs = [each.value.unsqueeze(0) if _is_lone_row(each) else each for each in outputs]
    first = outputs[0]
    if isinstance(first, Reduced):
        return combine(outputs, rows)
    if isinstance(first, list) and list(map(len, outputs)) == list(rows) and _are_rows(outputs):
        return [join([item], [1]) for output in outputs for item in output]
    if (children := _children(first)) is not None:
        each = [_children(output) or [] for output in outputs]
        if any(len(own) != len(children) for own in each):
            raise PipelineError("The step's output has other entries for each micro-batch. Return the same for all.")
        return _rebuilt(first, [join(column, rows) for column in zip(*each, strict=True)])
    if not isinstance(first, _ARRAYS) or len(outputs) == 1:
        is_partial = type(first).__module__ == "transformers.cache_utils"  # It has only the last stage's layers.
        return None if is_partial else first
    if any(output.shape[1:] != first.shape[1:] for output in outputs):
        shapes = some(str(tuple(output.shape)) for output in outputs)
        raise PipelineError(f"The step returns {shapes} for its micro-batches, which cannot be joined. Pad them.")
    return torch.cat(list(outputs)) if isinstance(first, Tensor) else np.concatenate(outputs)


def mapped(node: Any, change: Any) -> Any:
    children = _children(node)
    if children is None and isinstance(node, list | tuple):
        children = list(node)
    return change(node) if children is None else _rebuilt(node, [mapped(child, change) for child in children])


def _is_lone_row(output: Any) -> bool:
    return isinstance(output, Reduced) and output.leading.kind == "row"


def _are_rows(lists: Sequence[list[Any]]) -> bool:
    """`[logits, labels]` for micro-batches of two rows looks like a list with an entry for each row."""
    arrays = [(leaf, len(each)) for each in lists for leaf in each if isinstance(leaf, _ARRAYS)]
    return not arrays or any(len(leaf) != count for leaf, count in arrays)


def _children(node: Any) -> list[Any] | None:
    """None for what is no container, and for a list with no tensors in it, which has an entry for each row."""
    if isinstance(node, Mapping):
        return list(node.values())
    if is_dataclass_instance(node) and not isinstance(node, Reduced):
        return [getattr(node, field.name) for field in dataclasses.fields(node) if field.init]
    if isinstance(node, list | tuple):
        leaves = (leaf for child in node for leaf in _leaves(child))
        return list(node) if any(isinstance(leaf, (*_ARRAYS, Reduced)) for leaf in leaves) else None
    return None


def _rebuilt(node: Any, children: list[Any]) -> Any:
    if isinstance(node, Mapping):
        entries = dict(zip(node, children, strict=True))
        if hasattr(node, "default_factory"):
            return type(node)(node.default_factory, entries)  # type: ignore[call-arg]
        return type(node)(**entries) if is_dataclass_instance(node) else type(node)(entries)  # type: ignore[call-arg]
    if is_dataclass_instance(node):
        names = [field.name for field in dataclasses.fields(node) if field.init]
        return dataclasses.replace(node, **dict(zip(names, children, strict=True)))
    return type(node)(*children) if is_namedtuple(node) else type(node)(children)


def _leaves(node: Any) -> list[Any]:
    children = _children(node)
    return [node] if children is None else [leaf for child in children for leaf in _leaves(child)]
