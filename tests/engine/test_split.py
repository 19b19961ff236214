import torch
from hypothesis import given
from hypothesis import strategies as st

from dszero.checkpoint.stored import Piece, StoredTensor
from dszero.engine.split import Split


@given(st.lists(st.integers(0, 40), min_size=1, max_size=6), st.integers(1, 7), st.integers(0, 5))
def test_slices_are_those_of_a_buffer_that_is_cut_into_equal_parts(sizes, ranks, padding):
    part, offset = max(-(-(sum(sizes) + padding) // ranks), 1), 0
    buffer = list(range(part * ranks))
    for size in sizes:
        split, elements = Split(size, part, offset), buffer[offset : offset + size]
        for rank in range(ranks):
            own = buffer[rank * part : (rank + 1) * part]
            expected = [element for element in elements if element in own]
            assert elements[split.of(rank)] == own[split.within_part(rank)] == expected
            assert (rank in split.owners()) == bool(expected)
        offset += size


@given(st.integers(0, 60), st.integers(1, 7), st.integers(1, 7))
def test_what_any_ranks_wrote_any_others_read(size, writers, readers):
    whole = torch.arange(size)
    written = [Split.even(size, writers).of(rank) for rank in range(writers)]

    def piece(part):
        return Piece(part.start, part.stop - part.start, lambda out, first: out.copy_(whole[part][first:][: len(out)]))

    stored = StoredTensor(list(map(piece, written)), whole.shape, whole.dtype)
    assert torch.equal(torch.cat([stored.read_slice(Split.even(size, readers).of(r)) for r in range(readers)]), whole)
