"""Picks the cases of a parametrized test that a shorter run takes. The choice is the same on every run."""

import itertools
import zlib


def covering(cases, strength, name):
    """The indices of cases that contain every combination of `strength` values, or one case for strength 0.

    A case is a tuple of hashable values. `name` rotates the start, so that different tests begin at different cases.
    """
    start = zlib.crc32(name.encode()) % len(cases)
    order = [*range(start, len(cases)), *range(start)]
    covers = [set(itertools.combinations(enumerate(case), min(strength, len(case)))) for case in cases]
    chosen, missing = [], set().union(*covers)
    while missing:
        chosen.append(max(order, key=lambda index: len(covers[index] & missing)))
        missing -= covers[chosen[-1]]
    return sorted(chosen)
