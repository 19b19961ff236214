import itertools
import math

from hypothesis import given
from hypothesis import strategies as st

from dszero.distributed.dims import AXES, MODEL_PARALLEL, ZERO_OF_EXPERTS, ParallelDims

ANY_AXIS = st.sampled_from(["pp", "sp", "tp", "ep"])


def meshes(axis, count, size):
    return [ParallelDims(**{axis: count}, world_size=size, rank=rank) for rank in range(size)]


@given(st.integers(1, 4), st.integers(1, 4), st.sampled_from(["sp", "tp"]), st.integers(1, 4))
def test_each_rank_has_one_place(stages, replicas, axis, parts):
    size = stages * replicas * parts
    every = [ParallelDims(pp=stages, world_size=size, rank=rank, **{axis: parts}) for rank in range(size)]
    places = [(mesh.pp_rank, mesh.dp_rank) for mesh in every]
    assert places == [(stage, replica) for stage in range(stages) for replica in range(replicas) for _ in range(parts)]
    assert all(every[mesh.rank_of_stage(stages - 1)].dp_rank == mesh.dp_rank for mesh in every)


@given(st.sampled_from(["tp", "ep"]), st.integers(2, 4), st.integers(1, 4))
def test_neighbours_have_all_the_pieces_and_share_a_batch_unless_those_are_experts(axis, pieces, times):
    every = meshes(axis, pieces, pieces * times)
    assert [mesh.index(*MODEL_PARALLEL) for mesh in every] == list(range(pieces)) * times
    assert {mesh.size(*ZERO_OF_EXPERTS) for mesh in every} == {times}
    assert len({mesh.dp_rank for mesh in every}) == every[0].dp == (times if axis == "tp" else len(every))


@given(ANY_AXIS, st.integers(1, 12), st.integers(1, 12))
def test_both_ways_out_of_a_refusal_work(axis, count, size):
    problems = list(meshes(axis, count, size)[0].problems())
    assert bool(problems) == bool(size % count)
    for problem in problems:
        ranks, fewer = int(problem.split("Use ")[1].split()[0]), int(problem.rpartition("=")[2].rstrip("."))
        assert 0 < ranks - size < count and ranks % count == 0
        assert [each for each in range(fewer, count) if size % each == 0] == [fewer]


@given(st.integers(1, 24), st.integers(1, 24), st.integers(2, 24))
def test_a_proposed_size_divides_the_ranks_and_the_heads(ranks, heads, size):
    nearest = ParallelDims(world_size=ranks).nearest_size(size, lambda each: heads % each == 0)
    common = math.gcd(ranks, heads)
    assert common % nearest == 0 and (nearest == 1) == (common == 1)
    assert all(common % each for each in range(2, 25) if abs(each - size) < abs(nearest - size))


@given(st.lists(st.integers(1, 3), min_size=6, max_size=6), st.sets(st.sampled_from(AXES), min_size=1), st.data())
def test_a_group_has_the_ranks_that_differ_along_its_axes_only(sizes, chosen, data):
    places = list(itertools.product(*map(range, sizes)))
    rank = data.draw(st.integers(0, len(places) - 1))
    named = {axis: size for axis, size in zip(AXES, sizes, strict=True) if axis != "dp_shard"}
    dims = ParallelDims(world_size=len(places), rank=rank, **named)
    axes = [axis for axis in AXES if axis in chosen]
    fixed = [number for number, axis in enumerate(AXES) if axis not in chosen]
    expected = tuple(other for other, place in enumerate(places) if all(place[n] == places[rank][n] for n in fixed))
    assert expected in dims.ranks_along(*axes)
    assert (dims.size(*axes), dims.index(*axes)) == (len(expected), expected.index(rank))


def test_the_device_mesh_has_the_same_groups():
    mesh = (dims := ParallelDims(pp=2, tp=2, world_size=8, rank=5)).mesh
    assert tuple(mesh.get_coordinate()) == tuple(dims.index(axis) for axis in AXES)
    assert mesh.mesh.reshape(-1, 2).tolist() == list(map(list, dims.ranks_along("tp")))
