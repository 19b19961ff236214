"""Helpers for printing errors and text to a terminal."""

import sys
from typing import NoReturn

from dszero.distributed import ranks
from dszero.errors import CheckpointError, ConfigError, DSZeroError, NonFiniteError, StepError


def exit_with(error: DSZeroError, on_all_ranks: bool = True) -> NoReturn:
    """Exits without a traceback. An error that all ranks raise is printed only by rank 0."""
    is_silent = on_all_ranks and isinstance(error, ConfigError | CheckpointError | NonFiniteError) and ranks.rank() > 0
    is_silent = is_silent and not isinstance(error, StepError)
    sys.exit(1 if is_silent else f"dszero.{type(error).__name__}: {error}")


def printable(text: str) -> str:
    """Replaces the control characters that a terminal would interpret."""
    return "".join(char if char.isprintable() or char in "\n\t" else "\ufffd" for char in text)
