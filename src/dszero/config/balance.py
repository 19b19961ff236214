"""Assigns each parameter of a per-tensor optimizer to the rank that steps it."""

import functools
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

Shape = Sequence[int]
Sizes = tuple[tuple[Shape, int], ...]
"""The shapes of some parameters, each with a size."""


def assign_owners(shapes: Sequence[Shape], ranks: Sequence[int], fixed: Mapping[int, int] | None = None) -> list[int]:
    """Returns one of `ranks` for each shape. `fixed` maps the indices of those that have an owner already to it.

    The costliest goes first, to the rank with the least so far. The cost is a shape's share of all elements plus its
    share of all matrix products, since an optimizer's memory follows the one and its time often the other.
    """
    costs = [
        first + second
        for first, second in zip(
            _shares([*map(math.prod, shapes)]), _shares([*map(_product_flops, shapes)]), strict=True
        )
    ]
    owners = dict(fixed or {})
    loads = dict.fromkeys(ranks, 0.0)
    for index, rank in owners.items():
        if rank in loads:
            loads[rank] += costs[index]
    heap = sorted((load, rank) for rank, load in loads.items())
    for index in sorted(set(range(len(shapes))) - set(owners), key=lambda index: (-costs[index], index)):
        load, owners[index] = heap[0]
        heapq.heapreplace(heap, (load + costs[index], owners[index]))
    return [owners[index] for index in range(len(shapes))]


def near_holders(owners: Sequence[int], shapes: Sequence[Shape], holders: Mapping[int, int]) -> list[int]:
    """Swaps the owners of equally costly shapes, so that as many as possible are the rank that has their gradient.

    `holders` maps the indices that may change to that rank. Each rank keeps its load.
    """
    costs = [(math.prod(shape), _product_flops(shape)) for shape in shapes]
    places: defaultdict[tuple[int, int], Counter[int]] = defaultdict(Counter)
    for index in holders:
        places[costs[index]][owners[index]] += 1
    result = list(owners)
    elsewhere = []
    for index, rank in holders.items():
        if places[costs[index]][rank]:
            places[costs[index]][rank] -= 1
            result[index] = rank
        else:
            elsewhere.append(index)
    left = {cost: counts.elements() for cost, counts in places.items()}
    for index in elsewhere:
        result[index] = next(left[costs[index]])
    return result


def largest_load(sizes: Sizes, ranks: int) -> int:
    """Returns the largest sum of `sizes` that one rank owns."""
    return _largest_load(sizes, min(ranks, len(sizes)))


@functools.lru_cache(maxsize=64)  # The planner asks for each candidate, on many numbers of ranks.
def _largest_load(sizes: Sizes, ranks: int) -> int:
    loads = [0] * ranks
    for owner, (_, size) in zip(assign_owners([shape for shape, _ in sizes], range(ranks)), sizes, strict=True):
        loads[owner] += size
    return max(loads, default=0)


def _product_flops(shape: Shape) -> int:
    elements = math.prod(shape)
    return elements * min(shape[0], elements // shape[0]) if elements and len(shape) > 1 else elements


def _shares(sizes: Sequence[int]) -> list[float]:
    total = max(sum(sizes), 1)
    return [size / total for size in sizes]
