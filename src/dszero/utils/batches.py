"""Splits a batch into micro-batches along the first dimension, and merges their step outputs."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import is_dataclass_instance, is_namedtuple
from torch import Tensor
from torch.utils._pytree import tree_leaves

from dszero.errors import PipelineError, some

_ARRAYS = (Tensor, np.ndarray)


def rows_of(batch: Any, is_split: bool) -> int:
    """Returns the first dimension that the batch's tensors share. A tensor of length 1 is broadcast to all rows."""
    leaves = leaves_of(batch)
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


def merge(parts: Sequence[Any], weights: Sequence[float], reduction: str = "mean") -> Any:
    """Concatenates tensors and reduces scalars, for outputs that a pass over the full batch cannot provide."""
    first = parts[0]
    if (children := _children(first)) is not None:
        each = [_children(part) or [] for part in parts]
        if any(len(own) != len(children) for own in each):
            raise PipelineError("The step's output has other entries for each micro-batch. Return the same for all.")
        return _rebuilt(first, [merge(column, weights, reduction) for column in zip(*each, strict=True)])
    if isinstance(first, _ARRAYS) and first.ndim:
        return torch.cat(list(parts)) if isinstance(first, Tensor) else np.concatenate(parts)
    if not isinstance(first, Tensor | Real) or len(parts) == 1:
        return first
    extremes = (torch.maximum, torch.minimum) if isinstance(first, Tensor) else (max, min)
    if fold := dict(zip(("sum", "max", "min"), (operator.add, *extremes), strict=True)).get(reduction):
        return functools.reduce(fold, parts)
    shares = [part * (weight / sum(weights)) for part, weight in zip(parts, weights, strict=True) if weight]
    return sum(shares) if shares else first


def mapped(node: Any, change: Any) -> Any:
    children = _children(node)
    if children is None and isinstance(node, list | tuple):
        children = list(node)
    return change(node) if children is None else _rebuilt(node, [mapped(child, change) for child in children])


def _children(node: Any) -> list[Any] | None:
    """Returns a container's children, or None for a leaf. A list without tensors is a leaf with one entry per row."""
    if isinstance(node, Mapping):
        return list(node.values())
    if is_dataclass_instance(node):
        return [getattr(node, field.name) for field in dataclasses.fields(node) if field.init]
    if isinstance(node, list | tuple):
        leaves = (leaf for child in node for leaf in leaves_of(child))
        return list(node) if any(isinstance(leaf, _ARRAYS) for leaf in leaves) else None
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


def leaves_of(node: Any) -> list[Any]:
    children = _children(node)
    return [node] if children is None else [leaf for child in children for leaf in leaves_of(child)]


def tensors_in(batch: Any) -> list[Tensor]:
    leaves = tree_leaves(dict(batch) if hasattr(batch, "keys") else batch)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]
