"""The errors that dszero raises."""

import difflib
from collections.abc import Iterable


class DSZeroError(Exception):
    """The base of every error of ours. Its message is complete without a traceback."""


class ConfigError(DSZeroError, ValueError):
    """Settings that cannot take effect. Each of `problems` names a key, the cause and the fix."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        count = "1 problem" if len(self.problems) == 1 else f"{len(self.problems)} problems"
        return "\n  ".join([f"{count} in the settings", *self.problems])


class PipelineError(ConfigError):
    """A step did something that a pipeline cannot run right. Every stage raises it, before the optimizer steps."""

    def __str__(self) -> str:
        return "\n".join(self.problems)


class StepError(ConfigError):
    """Settings that cannot take this batch. The ranks that have other batches do not raise it."""


class ShardError(DSZeroError, RuntimeError):
    """Sharded state was used in a way, or at a moment, that would give a wrong result."""


class CheckpointError(DSZeroError, RuntimeError):
    """A checkpoint could not be written, read, or applied to this model."""


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """There is nothing at a checkpoint's path."""


class NonFiniteError(DSZeroError, FloatingPointError):
    """Too many steps in a row had gradients that were not finite."""


class RankError(DSZeroError, RuntimeError):
    """Another rank has failed, has ended, or is stuck."""


def raise_problems(problems: Iterable[str]) -> None:
    """Raise one `ConfigError` for all of `problems`, if there are any."""
    if unique := list(dict.fromkeys(problems)):
        raise ConfigError(*unique)


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is most likely a misspelling of."""
    return next(iter(difflib.get_close_matches(word, list(choices), n=1)), None)


def some(names: Iterable[str], limit: int = 5) -> str:
    """The first few names, for a message."""
    names = list(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
