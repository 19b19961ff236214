import dataclasses
import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from dszero.checkpoint.stored import Chunk, StoredTensor
from dszero.distributed.dims import AXES, ZERO, ParallelDims
from dszero.state.flat_shard import FlatShardSpec, covers
from dszero.state.spec import OnRanks, ParamSpec, Replicate, Shard


@given(st.lists(st.integers(0, 40), min_size=1, max_size=6), st.integers(1, 7), st.integers(0, 5))
def test_slices_are_those_of_a_buffer_that_is_cut_into_equal_parts(sizes, ranks, padding):
    part, offset = max(-(-(sum(sizes) + padding) // ranks), 1), 0
    buffer = list(range(part * ranks))
    for size in sizes:
        split, elements = FlatShardSpec(size, part, offset), buffer[offset : offset + size]
        for rank in range(ranks):
            own = buffer[rank * part : (rank + 1) * part]
            expected = [element for element in elements if element in own]
            assert elements[split.of(rank)] == own[split.in_partition(rank)] == expected
            assert (rank in split.owners()) == bool(expected)
        offset += size


@given(st.integers(0, 60), st.integers(1, 7), st.integers(1, 7))
def test_what_any_ranks_wrote_any_others_read(size, writers, readers):
    whole = torch.arange(size)
    written = [FlatShardSpec.even(size, writers).of(rank) for rank in range(writers)]

    def piece(part):
        return Chunk(part.start, part.stop - part.start, lambda out, first: out.copy_(whole[part][first:][: len(out)]))

    stored = StoredTensor(list(map(piece, written)), whole.shape, whole.dtype)
    assert torch.equal(
        torch.cat([stored.read_slice(FlatShardSpec.even(size, readers).of(r)) for r in range(readers)]), whole
    )


@given(st.integers(1, 30), st.integers(1, 4), st.integers(1, 4), st.data())
def test_a_stages_replicas_hold_copies_that_count_once(size, stages, replicas, data):
    stage, ranks, elements = data.draw(st.integers(0, stages - 1)), range(stages * replicas), list(range(size))
    copied = FlatShardSpec.copied(size, replicas, stage * replicas)
    dealt = copied.deduplicated()
    assert [elements[copied.of(rank)] for rank in ranks] == [elements * (rank // replicas == stage) for rank in ranks]
    for slices in (map(copied.counted, ranks), map(dealt.of, ranks), map(copied.of, copied.owners())):
        assert [element for part in slices for element in elements[part]] == elements
    assert covers(copied, dealt)
    assert covers(dealt, copied) == (replicas == 1)


@given(st.integers(1, 20), st.integers(2, 4), st.integers(1, 4), st.integers(0, 9), st.booleans(), st.data())
def test_the_ranks_with_a_piece_shard_it_among_them(size, pieces, sharers, offset, is_expert, data):
    home = data.draw(st.integers(0, pieces - 1)) if is_expert else None
    elements, part = list(range(size * (1 if is_expert else pieces))), -(-(offset + size) // sharers)
    split = FlatShardSpec(len(elements), part, offset, chunks=pieces, owner=home)
    for rank in range(pieces * sharers):
        place, piece = divmod(rank, pieces)
        own = elements * (piece == home) if is_expert else elements[piece * size :][:size]
        own_part = [*[None] * offset, *own][place * part :][:part]
        expected = [element for element in own_part if element is not None]
        assert elements[split.of(rank)] == own[split.in_chunk(rank)] == own_part[split.in_partition(rank)] == expected
        assert (rank in split.owners()) == bool(expected)


@given(st.integers(1, 20), st.integers(2, 4), st.integers(1, 4), st.booleans(), st.data())
def test_copies_of_a_piece_count_once(size, pieces, sharers, is_expert, data):
    home = data.draw(st.integers(0, pieces - 1)) if is_expert else None
    elements, ranks = list(range(size * (1 if is_expert else pieces))), range(pieces * sharers)
    copied = FlatShardSpec(len(elements), size, replication=sharers, chunks=pieces, owner=home)
    dealt = copied.deduplicated()
    for slices in (map(copied.counted, ranks), map(dealt.of, ranks), map(copied.of, copied.owners())):
        assert sorted(element for part in slices for element in elements[part]) == elements
    assert covers(copied, dealt)


@st.composite
def specs(draw):
    """A weight of 4 x 6 on any mesh, with a placement on each axis that may cut it."""
    sizes = {axis: draw(st.integers(1, 2)) for axis in AXES}
    dims = ParallelDims(world_size=math.prod(sizes.values()), **{a: n for a, n in sizes.items() if a != "dp_shard"})
    placements = {"pp": OnRanks((draw(st.integers(0, dims.pp - 1)),))}
    if dims.ep > 1 and draw(st.booleans()):
        placements["ep"] = draw(st.sampled_from([Shard(0), OnRanks((1,))]))
    if dims.tp > 1:
        placements["tp"] = draw(st.sampled_from([Replicate(), *[Shard(0), Shard(1)] * ("ep" not in placements)]))
    return ParamSpec(torch.Size([4, 6]), dims, placements)


@given(specs(), st.integers(0, 5))
def test_on_any_mesh_a_rank_holds_its_part_of_its_groups_buffer(spec, offset):
    axis = "ep" if "ep" in spec.placements else "tp"
    placement, zero = spec.placements.get(axis), [each for each in ZERO if each != axis]
    size = 24 // (2 if isinstance(placement, Shard) else 1)
    part = -(-(offset + size) // spec.dims.size(*zero))
    split, ranks = spec.partitioned(FlatShardSpec(size, part, offset)), range(spec.dims.world_size)
    for rank in ranks:
        dims = dataclasses.replace(spec.dims, rank=rank)
        has_it = dims.pp_rank in spec.stages and (not isinstance(placement, OnRanks) or dims.index(axis) == 1)
        chunk = [*range(24)][dims.index(axis) * size if size < 24 else 0 :][:size] * has_it
        own = [*[None] * offset, *chunk][dims.index(*zero) * part :][:part]
        assert [*range(24)][split.of(rank)] == [element for element in own if element is not None]
        assert [*range(24)][spec.without_zero.of(rank)] == chunk
        assert (rank in split.holders()) == (split.of(rank).stop > split.of(rank).start)
    dealt = split.deduplicated()
    near = [map(split.of, split.owners_near(rank)) for rank in split.holders()]
    for slices in (map(split.counted, ranks), map(dealt.of, ranks), map(split.of, split.owners()), *near):
        assert sorted(element for each in slices for element in range(24)[each]) == [*range(24)]
