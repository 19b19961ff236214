"""Lists the patches, so that a test can require an upstream check for each."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import ParamSpec

from dszero.utils.patching import Changes, reversible

P = ParamSpec("P")
PATCHES: dict[str, str] = {}
"""The reason for each patch, by its name."""


def patch(changes: Callable[P, Changes]) -> Callable[P, AbstractContextManager[None]]:
    """Turns a generator of changes into a context manager that applies them, and undoes them on exit."""
    PATCHES[changes.__name__] = changes.__doc__ or ""
    return reversible(changes)
