"""The strategy's settings. The dataclasses are also Hydra structured configs."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from dszero.config.document import Document, plain, read_document
from dszero.config.keys import FLAG, Kind, one_of
from dszero.config.validate import AUTO, document_problems
from dszero.errors import ConfigError, nearest, raise_problems

DEFAULT_STAGE = 2


@dataclass(kw_only=True)
class CheckpointConfig:
    """How checkpoints are written. Both formats are recognised on load, whatever is set here."""

    format: str = "full"
    """`full`: one ordinary Lightning file. `sharded`: a folder to which each rank writes its own slices."""

    async_save: bool = False
    """Write in the background, from a snapshot."""

    exclude_frozen: bool = False
    """Leave out the frozen weights that are still as the module built them."""


@dataclass(kw_only=True)
class StrategyConfig:
    """The arguments of `DSZeroStrategy`, as Hydra instantiates it."""

    _target_: str = "dszero.DSZeroStrategy"

    stage: int | None = None
    """What is sharded: nothing (0), optimizer state (1), gradients too (2), weights too (3). By default 2."""

    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)

    gather_gradients: Any = AUTO
    """Whether `p.grad` is made whole: after every backward (True), never (False), or for the hooks that read it."""

    deepspeed: Any = None
    """Any other engine setting: a dict, or the path of a `ds_config.json`."""

    timeout: float | None = None
    """Seconds that a rank waits for the others."""

    process_group_backend: str | None = None
    """By default NCCL on CUDA, and gloo on CPU."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The strategy's arguments, checked, in plain form."""

    stage: int
    checkpoint: CheckpointConfig
    gather_gradients: bool | str
    deepspeed: Document
    timeout: timedelta | None


_SECONDS = Kind(
    "a timedelta or a number of seconds above 0",
    lambda value: (
        value is None
        or (isinstance(value, timedelta) and value > timedelta(0))
        or (type(value) in (int, float) and 0 < value < math.inf)
    ),
)
_KINDS = {
    "stage": one_of(0, 1, 2, 3, None),
    "gather_gradients": one_of(AUTO, True, False),
    "timeout": _SECONDS,
    "checkpoint.format": one_of("full", "sharded"),
    "checkpoint.async_save": FLAG,
    "checkpoint.exclude_frozen": FLAG,
}
_NOT_SETTINGS = {
    "find_unused_parameters": "dszero always allows unused parameters. Remove it.",
    "config": "Pass a DeepSpeed config as deepspeed=...",
    **dict.fromkeys(
        ("offload", "pipeline", "parallel", "compile", "activation_checkpointing"),
        "This version of dszero does not have the feature. Remove it.",
    ),
}


def parse_settings(arguments: Mapping[str, Any], other_names: Iterable[str] = ()) -> Settings:
    """Check the strategy's arguments, and raise one `ConfigError` for everything that is wrong with them.

    `other_names` are further arguments of the strategy, which serve as suggestions for a misspelt one.
    """
    problems: list[str] = []
    given = dict(arguments)
    try:
        document = read_document(given.pop("deepspeed", None))
    except ConfigError as error:
        problems += error.problems
        document = Document()
    try:
        checkpoint = _section("checkpoint", given.pop("checkpoint", None))
    except ConfigError as error:
        problems += error.problems
        checkpoint = {}
    given.update({f"checkpoint.{key}": value for key, value in checkpoint.items()})
    problems += _argument_problems(given, [*_KINDS, "checkpoint", "deepspeed", *other_names])

    stage, file_stage = given.get("stage"), document.get("zero_optimization.stage", AUTO)
    if stage is None:
        stage = DEFAULT_STAGE if file_stage == AUTO else file_stage
    elif file_stage not in (AUTO, stage):
        where = document.where("zero_optimization.stage")
        problems.append(f"stage={stage!r} conflicts with {where}, which is {file_stage!r}. Remove one of the two.")
    problems += document_problems(document, stage if stage in (0, 1, 2, 3) else None)
    raise_problems(problems)

    timeout = given.get("timeout")
    return Settings(
        stage=int(stage),
        checkpoint=CheckpointConfig(**checkpoint),
        gather_gradients=given.get("gather_gradients", AUTO),
        deepspeed=document,
        timeout=timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout,
    )


def _section(name: str, value: Any) -> dict[str, Any]:
    value = plain(value, name)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if value is None or isinstance(value, Mapping):
        return dict(value or {})
    raise ConfigError(f"{name}: expected a section, got {value!r}. Pass a dict such as {{'format': 'sharded'}}.")


def _argument_problems(given: Mapping[str, Any], names: list[str]) -> Iterator[str]:
    for key, value in given.items():
        if key not in _KINDS:
            match = nearest(key, names)
            yield f"{key}: unknown setting. " + _NOT_SETTINGS.get(
                key, f"Did you mean {match}?" if match else "Remove it."
            )
        elif not _KINDS[key].accepts(value):
            yield f"{key}: {value!r} is not valid. Set it to {_KINDS[key].name}."
