"""Picks the cases of a parametrized test that a shorter run takes. The choice is the same on every run."""

import itertools
import zlib


def chosen(cases, amount, name):
    """Of one test's cases. `quick` and `more` have none in common."""
    if amount == "all":
        return cases
    cases = [case for case in cases if not case.get_closest_marker("exhaustive")]
    slow = [case for case in cases if case.get_closest_marker("slow")]
    fast = [case for case in cases if case not in slow]
    quick = _covering(list(filter(_is_quick, fast)), 0, name) if any(map(_needs_ranks, fast)) else fast
    if amount == "quick":
        return quick
    # With two parameters, all pairs would be the whole matrix.
    strength = 2 if fast and len(_values(fast[0])) > 2 else 1
    return [case for case in _covering(fast, strength, name) + _covering(slow, 0, name) if case not in quick]


def _needs_ranks(case):
    return case.get_closest_marker("ranks") is not None or "on_ranks" in case.fixturenames


def _is_quick(case):
    """On 2 cores, more than 2 ranks take turns, and a first compilation takes long."""
    ranks = case.get_closest_marker("ranks")
    has_many = ranks is not None and max(ranks.args, default=0) > 2
    return case.get_closest_marker("quick") or not (has_many or case.get_closest_marker("compiles"))


def _values(case):
    return tuple(map(repr, case.callspec.params.values())) if hasattr(case, "callspec") else ()


def _covering(cases, strength, name):
    return [cases[index] for index in covering(list(map(_values, cases)), strength, name)] if cases else []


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
