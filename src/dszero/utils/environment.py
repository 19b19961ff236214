"""Sets environment variables temporarily. Other variables keep any changes that user code makes in the meantime."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager

from dszero.utils.patching import replaced_item


def read_variables(*names: str) -> dict[str, str | None]:
    return {name: os.environ.get(name) for name in names}


def restore_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def environment(name: str, value: str) -> AbstractContextManager[None]:
    return replaced_item(os.environ, name, value)
