import math

from hypothesis import given
from hypothesis import strategies as st

from dszero.engine.mesh import Mesh

AXES = st.sampled_from(["stages", "sequence", "tensor", "expert"])


def meshes(axis, count, size):
    return [Mesh(**{"stages": 1, axis: count}, size=size, rank=rank) for rank in range(size)]


@given(st.integers(1, 4), st.integers(1, 4), st.sampled_from(["sequence", "tensor"]), st.integers(1, 4))
def test_each_rank_has_one_place(stages, replicas, axis, parts):
    size = stages * replicas * parts
    every = [Mesh(stages, size, rank, **{axis: parts}) for rank in range(size)]
    places = [(mesh.stage, mesh.replica) for mesh in every]
    assert places == [(stage, replica) for stage in range(stages) for replica in range(replicas) for _ in range(parts)]
    assert all(every[mesh.rank_of(stages - 1)].replica == mesh.replica for mesh in every)


@given(st.sampled_from(["tensor", "expert"]), st.integers(2, 4), st.integers(1, 4))
def test_neighbours_have_all_the_pieces_and_share_a_batch_unless_those_are_experts(axis, pieces, times):
    every = meshes(axis, pieces, pieces * times)
    assert [mesh.piece for mesh in every] == list(range(pieces)) * times
    assert {mesh.sharers_of_a_piece for mesh in every} == {times}
    assert len({mesh.replica for mesh in every}) == every[0].replicas == (times if axis == "tensor" else len(every))


@given(AXES, st.integers(1, 12), st.integers(1, 12))
def test_both_ways_out_of_a_refusal_work(axis, count, size):
    problems = list(meshes(axis, count, size)[0].problems())
    assert bool(problems) == bool(size % count)
    for problem in problems:
        ranks, fewer = int(problem.split("Use ")[1].split()[0]), int(problem.rpartition("=")[2].rstrip("."))
        assert 0 < ranks - size < count and ranks % count == 0
        assert [each for each in range(fewer, count) if size % each == 0] == [fewer]


@given(st.integers(1, 24), st.integers(1, 24), st.integers(2, 24))
def test_a_proposed_size_divides_the_ranks_and_the_heads(ranks, heads, size):
    nearest = Mesh(1, ranks, 0).nearest_size(size, lambda each: heads % each == 0)
    common = math.gcd(ranks, heads)
    assert common % nearest == 0 and (nearest == 1) == (common == 1)
    assert all(common % each for each in range(2, 25) if abs(each - size) < abs(nearest - size))
