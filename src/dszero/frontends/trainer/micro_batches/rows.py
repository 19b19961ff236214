"""Finds the batch dimension (the rows) of a tensor, and concatenates micro-batch tensors into the whole batch's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from dszero.frontends.trainer.micro_batches.tracing import Record

VIEWS = {"flatten", "reshape", "reshape_as", "unflatten", "view", "view_as"}
_SELECTING = {"getitem", "index_select", "masked_select", "nonzero", "repeat_interleave", "where"}
_SLICING = {"chunk", "getitem", "narrow", "split", "tensor_split"}
_JOINING = {"cat", "concat", "concatenate", "hstack", "vstack"}
_PLACE_OF_DIM = {
    **dict.fromkeys(("argsort", "cummax", "cummin", "cumprod", "cumsum", "flip", "logcumsumexp", "sort"), 1),
    **dict.fromkeys(("log_softmax", "softmax", "softmin"), 1),
    **dict.fromkeys(("normalize", "roll"), 2),
}
"""Argument position of `dim`, for operations that mix the elements along a dimension but keep its size."""


class Source(NamedTuple):
    """An operand that has a batch dimension."""

    shape: torch.Size
    dim: int
    runs: int
    part: torch.Size
    """Shape of the operand on the first micro-batch."""


def grows(tensor: Tensor, records: list[Record]) -> bool:
    """Returns whether the micro-batch tensors together have as many elements as `tensor`."""
    return bool(records) and tensor.numel() == sum(record.shape.numel() for record in records)


def dimension(shape: Sequence[int], records: list[Record]) -> int:
    """Returns the batch dimension. A micro-batch of one row may have lost that dimension to `squeeze`."""
    parts = [record.shape for record in records if len(record.shape) == len(shape)]
    return next((dim for dim, size in enumerate(shape) if any(part[dim] != size for part in parts)), 0)


def concatenated(records: list[Record], shape: Sequence[int], runs: int) -> Tensor:
    ahead = max(torch.Size(shape[: dimension(shape, records)]).numel() * runs, 1)
    return torch.cat([record.value.reshape(ahead, -1) for record in records], 1).view(shape)  # type: ignore[union-attr]


def runs_after(operation: str, sources: list[Source], shape: Sequence[int], dim: int) -> int:
    """Returns `Tag.runs` for a result whose batch dimension is `dim`."""
    if operation in _JOINING and sources and shape[dim] != sources[0].shape[sources[0].dim]:
        lengths = {each.runs and each.shape[each.dim] // each.runs for each in sources}
        return shape[dim] // length if len(lengths) == 1 and (length := lengths.pop()) else 0
    found = {_runs_from(operation, source, shape, dim) for source in sources} or {1}
    return found.pop() if len(found) == 1 else 0


def _runs_from(operation: str, source: Source, shape: Sequence[int], dim: int) -> int:
    before = source.shape[source.dim]
    after = shape[dim]
    if not before or not after:
        return 1
    if operation in VIEWS:
        runs, rest = divmod(source.runs * source.shape[: source.dim].numel(), max(torch.Size(shape[:dim]).numel(), 1))
    elif before == after or operation in ("repeat", "tile") or (source.runs > 1 and operation in _SLICING):
        runs, rest = divmod(source.runs * after, before)
    else:
        return int((source.dim, source.runs) == (0, 1) and operation in (*_SELECTING, "layer"))
    return 0 if rest else runs


def mixes(operation: str, args: Sequence[Any], kwargs: dict[str, Any], source: Source) -> bool:
    """Returns whether a row of the result depends on other rows of the first operand."""
    if operation == "batch_norm":
        return bool(kwargs.get("training"))
    if operation not in _PLACE_OF_DIM:
        return operation in ("flipud", "msort") and source.dim == 0
    given = kwargs.get(
        "dim", kwargs.get("dims", args[_PLACE_OF_DIM[operation] :][: None if operation == "flip" else 1])
    )
    dims = [dim for dim in tree_leaves(given) if isinstance(dim, int)] or [source.dim if operation == "roll" else -1]
    return any(dim % len(source.shape) == source.dim for dim in dims)


def possible_dimensions(shapes: list[torch.Size], rows: list[int], sources: list[Source]) -> list[int | None]:
    """Returns the candidates for the batch dimension of a layer's output, with the conventional one first."""
    shape = shapes[0]
    differing = [dim for dim in range(len(shape)) if len({each[dim] for each in shapes}) > 1]
    if differing or len(set(rows)) > 1:
        return [next(iter(differing), None)]
    if kept := [each.dim for each in sources if shape[: len(each.part)] == each.part]:
        return [kept[0]]
    likely = [each.dim for each in sources if shape[: each.dim + 1] == each.part[: each.dim + 1]]
    sizes = {rows[0], *(each.part[each.dim] for each in sources if each.dim < len(each.part))}
    likely += [dim for dim, size in enumerate(shape) if size in sizes]
    likely += [0] * (bool(shape) and shape[0] % rows[0] == 0)
    return [*dict.fromkeys(likely), None]


def counts_up(tensor: Tensor, records: list[Record]) -> bool:
    """Returns whether the tensor is an `arange` in every pass, as row indices are."""
    values = [tensor, *(record.value for record in records)]
    if tensor.dtype != torch.int64 or any(each is None or each.ndim != 1 for each in values):
        return False
    return all(each.tolist() == list(range(len(each))) for each in values)  # type: ignore[union-attr,arg-type]
