"""The assignment of owners."""

import math
import operator
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from dszero.config.balance import assign_owners, largest_load, near_holders

shapes = st.lists(st.lists(st.integers(1, 300), max_size=3).map(tuple), max_size=40)
counts = st.integers(1, 9)


@given(shapes, counts, st.data())
def test_each_shape_gets_one_of_the_ranks_and_keeps_one_that_it_has(shapes, count, data):
    ranks = range(3, 3 + count)
    fixed = {index: data.draw(st.sampled_from(ranks)) for index in range(len(shapes) // 2)}
    owners = assign_owners(shapes, ranks, fixed)
    assert len(owners) == len(shapes) and set(owners) <= set(ranks)
    assert all(owners[index] == owner for index, owner in fixed.items())


@given(st.lists(st.integers(1, 10_000), min_size=1, max_size=60), counts)
def test_no_rank_exceeds_its_share_by_more_than_one_tensor(sizes, count):
    largest = largest_load(tuple(((size,), size) for size in sizes), count)
    assert sum(sizes) / count <= largest <= sum(sizes) / count + max(sizes)


@given(shapes, counts, st.integers(1, 3))
def test_repeated_layers_are_spread_evenly(layer, count, rounds):
    layer = list({math.prod(shape): shape for shape in layer}.values())
    sizes = tuple((shape, math.prod(shape)) for shape in layer * count * rounds)
    assert largest_load(sizes, count) == rounds * sum(map(math.prod, layer))


@given(st.lists(st.tuples(st.sampled_from([(2, 3), (4,)]), st.integers(0, 2), st.integers(0, 2))))
def test_owners_move_to_holders_as_far_as_their_loads_allow(rows):
    shapes, owners, holders = ([row[column] for row in rows] for column in range(3))
    moved = near_holders(owners, shapes, dict(enumerate(holders)))
    before, after, wanted = (Counter(zip(shapes, ranks, strict=True)) for ranks in (owners, moved, holders))
    assert after == before
    assert sum(map(operator.eq, moved, holders)) == (before & wanted).total()


def test_a_matrix_and_its_transpose_swap_owners():
    assert near_holders([0, 1, 0, 1], [(2, 8), (8, 2)] * 2, {0: 0, 1: 0, 2: 1, 3: 1}) == [0, 0, 1, 1]
