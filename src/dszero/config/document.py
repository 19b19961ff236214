"""Reads the `deepspeed=` argument, a dict or a file, into a `Document` that records each key's line number."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hjson

from dszero.errors import ConfigError

MAX_BYTES = 2**20
MAX_DEPTH = 32

_COMMENT_OR_WORD = re.compile(r'//.*|\#.*|/\*(?s:.*?)\*/|(?:"((?:[^"\\\n]|\\.)*)"|([\w.-]+))(\s*:)?')


@dataclass(frozen=True)
class Document:
    """A private copy of the user's DeepSpeed settings. Keys are addressed by dotted path."""

    values: dict[str, Any] = field(default_factory=dict)
    file: str | None = None
    lines: dict[str, int] = field(default_factory=dict)

    def get(self, path: str, default: Any = None) -> Any:
        node: Any = self.values
        for key in path.split("."):
            if not isinstance(node, dict) or key not in node:
                return default
            node = node[key]
        return node

    def where(self, path: str) -> str:
        """Returns the key's name for an error message, with its file and line if known."""
        line = f" ({self.file}, line {self.lines[path]})" if path in self.lines else ""
        return f"deepspeed.{path}{line}"


def read_document(source: Any) -> Document:
    if source is None:
        return Document()
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source).expanduser())
    if not isinstance(source, Mapping):
        raise ConfigError(f"deepspeed: expected a dict or the path of a JSON file, got {type(source).__name__}.")
    return Document(_copy(plain(source, "deepspeed"), "deepspeed"))


def plain(section: Any, name: str) -> Any:
    """Converts a `DictConfig` to a dict with its interpolations resolved. Other values are returned unchanged."""
    if "omegaconf" not in sys.modules:  # Importing it would take a quarter of dszero's own import time.
        return section
    from omegaconf import DictConfig, OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    if not isinstance(section, DictConfig):
        return section
    try:
        return OmegaConf.to_container(section, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{name}: {str(error).splitlines()[0]}. Give the key a value.") from None


def _read_file(path: Path) -> Document:
    name = f"deepspeed={path}"
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise ConfigError(f"{name}: the file is over the limit of 1 MiB. Is it a DeepSpeed config?")
        text = raw.decode("utf-8-sig")
        # DeepSpeed also parses with hjson, so a file means the same to both.
        pairs = hjson.loads(text, object_pairs_hook=_Pairs)
    except ConfigError:
        raise
    except OSError as error:
        raise ConfigError(f"{name}: cannot read the file ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{name}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None
    except hjson.HjsonDecodeError as error:
        raise ConfigError(f"{name}, line {error.lineno}: not valid JSON ({error.msg}). Fix the line.") from None
    except RecursionError:
        raise _too_deep(name) from None
    except (IndexError, OverflowError, ValueError):  # hjson raises these for an unclosed comment or a huge number.
        raise ConfigError(f"{name}: not valid JSON. Look for an unclosed comment or a broken number.") from None
    if not isinstance(pairs, _Pairs) or not text.strip():
        raise ConfigError(f"{name}, line 1: expected one JSON object, in braces.")
    values = _copy(pairs, name)
    lines: dict[str, int] = {}
    for key_path, line in zip(_key_paths(pairs), _key_lines(text), strict=False):
        if key_path in lines and "[]" not in key_path:
            raise ConfigError(f"{name}: {key_path} is set twice, on lines {lines[key_path]} and {line}. Remove one.")
        lines[key_path] = line
    return Document(values, str(path), lines)


class _Pairs(list[tuple[str, Any]]):
    """A JSON object as it was written, repeated keys included."""


def _too_deep(name: str) -> ConfigError:
    return ConfigError(f"{name}: nested deeper than the limit of {MAX_DEPTH}. Is it a DeepSpeed config?")


def _copy(node: Any, name: str, depth: int = 1) -> Any:
    if not isinstance(node, Mapping | list | tuple):
        return node
    if depth > MAX_DEPTH:
        raise _too_deep(name)
    if isinstance(node, _Pairs | Mapping):
        return {str(key): _copy(value, name, depth + 1) for key, value in dict(node).items()}
    return [_copy(item, name, depth + 1) for item in node]


def _key_paths(node: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(node, _Pairs):
        for key, value in node:
            yield prefix + key
            yield from _key_paths(value, f"{prefix}{key}.")
    elif isinstance(node, list):
        for item in node:
            yield from _key_paths(item, f"{prefix}[].")


def _key_lines(text: str) -> Iterator[int]:
    line = 1
    counted = 0
    for match in _COMMENT_OR_WORD.finditer(text):
        if match[3]:
            line = line + text.count("\n", counted, match.start())
            counted = match.start()
            yield line
