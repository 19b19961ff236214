"""Validates the user's DeepSpeed settings against the key table in `keys.py`."""

from collections.abc import Iterator
from typing import Any

from dszero.config.document import Document
from dszero.config.keys import KEYS, Key, Refused
from dszero.errors import nearest

AUTO = "auto"


def document_problems(document: Document, stage: int | None) -> Iterator[str]:
    """Yields the problems that do not depend on the Trainer. `stage` is None if it is invalid or still "auto"."""
    for path, value, rule in entries(document.values):
        if cause := _cause(path, value, rule, stage):
            yield f"{document.where(path)}: {cause}"
    if document.get("fp16.enabled") is True and document.get("bf16.enabled") is True:
        yield f"{document.where('fp16.enabled')} and {document.where('bf16.enabled')} are both true. Turn one off."
    for section in ("optimizer", "scheduler"):
        if isinstance(document.get(section), dict) and document.get(f"{section}.type") is None:
            yield f"{document.where(section)}: the section has no `type`. Add one, or remove the section."


def entries(values: dict[str, Any], rules: dict[str, Any] = KEYS, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yields each setting's path, value and rule. The rule of an unknown key is None."""
    for key, value in values.items():
        rule = rules.get(key)
        if isinstance(rule, dict) and isinstance(value, dict):
            yield from entries(value, rule, f"{prefix}{key}.")
        else:
            yield prefix + key, value, rule


def _cause(path: str, value: Any, rule: Any, stage: int | None) -> str | None:
    if rule is None:
        return f"unknown setting. {_suggestion(path)}"
    if isinstance(rule, Refused):
        return None if value in rule.idle or _is_switched_off(value) else f"{rule.reason}. Remove it."
    if not isinstance(rule, Key):
        return f"expected a section, got {value!r}. Its keys include {next(iter(rule))}."
    if value == AUTO:
        return None if rule.auto else f'"auto" has no source here. Set it to {rule.kind.name}, or remove it.'
    if not rule.kind.accepts(value):
        return f"{value!r} is not valid. Set it to {rule.kind.name}."
    if stage is not None and stage not in rule.stages and value != rule.idle:
        stages = " or ".join(map(str, rule.stages))
        return f"stage {stage} would ignore it. Remove it, or use stage {stages}."
    return None


def _is_switched_off(value: Any) -> bool:
    if isinstance(value, dict):
        return value.get("enabled") is False or value.get("device") == "none" or not any(value.values())
    return value is None


def _known_paths(rules: dict[str, Any] = KEYS, prefix: str = "") -> Iterator[str]:
    for key, rule in rules.items():
        yield prefix + key
        if isinstance(rule, dict):
            yield from _known_paths(rule, f"{prefix}{key}.")


def _suggestion(path: str) -> str:
    section, _, key = path.rpartition(".")
    siblings = {known.rpartition(".")[2]: known for known in _known_paths() if known.rpartition(".")[0] == section}
    anywhere = {known.rpartition(".")[2]: known for known in _known_paths()}
    if path in _known_paths():
        return "Write it as nested sections, not as one key with dots."
    if key in anywhere:
        return f"Did you mean deepspeed.{anywhere[key]}?"
    for names in (siblings, anywhere):
        if match := nearest(key, names):
            return f"Did you mean deepspeed.{names[match]}?"
    return "Remove it."
