"""Builds DeepSpeed's native ops."""

import fcntl
import logging
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from dszero.errors import DSZeroError
from dszero.utils.environment import environment
from dszero.zero.runtime import import_deepspeed

_log = logging.getLogger("lightning.pytorch.dszero")
_SECONDS_TO_LOAD = 3


class BuildError(DSZeroError):
    """Raised when a native op cannot be built. The message is a clause, for embedding in another message."""


def is_built(builder_name: str, device: torch.device) -> bool:
    builder, folder = _find(builder_name, device)
    return folder is None or (folder / f"{builder.name}.so").exists()


def _find(builder_name: str, device: torch.device) -> tuple[Any, Path | None]:
    """Returns the op's builder and its build folder. The folder is None if the op was prebuilt with DeepSpeed."""
    from torch.utils.cpp_extension import _get_build_directory, get_cxx_compiler

    import_deepspeed(device)
    from deepspeed.accelerator import get_accelerator
    from deepspeed.git_version_info import installed_ops

    builder = get_accelerator().create_op_builder(builder_name)
    if installed_ops.get(builder.name):
        return builder, None
    if not shutil.which(get_cxx_compiler()):
        raise BuildError(f"there is no C++ compiler ({get_cxx_compiler()}): install g++, or name one in CXX")
    try:
        return builder, Path(_get_build_directory(builder.name, verbose=False))
    except OSError as error:
        raise BuildError(f"there is no folder to build in ({error}): set TORCH_EXTENSIONS_DIR") from error


def load_op(builder_name: str, device: torch.device) -> Any:
    import ninja

    builder, folder = _find(builder_name, device)
    if folder is None:
        return builder.load(verbose=False)
    try:
        with (folder / "dszero.lock").open("w") as lock:
            # The OS releases this lock if its holder dies. torch's lock file would remain, and block forever.
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / "lock").unlink(missing_ok=True)
            # An unactivated virtualenv lacks ninja on PATH, and another ninja version would trigger a rebuild.
            with environment("PATH", os.pathsep.join([ninja.BIN_DIR, os.environ.get("PATH", "")])):
                if builder.name not in builder._loaded_ops and not builder.is_compatible(False):
                    raise BuildError(_LACKS.get(builder.name, f"this machine lacks what {builder.name} needs"))
                if builder.name == "async_io":  # Its builder would also build this op, without our lock.
                    load_op("PinMemoryBuilder", device)
                with _announced_if_slow(builder.name, folder):
                    return builder.load(verbose=False)
    except BuildError:
        raise
    except Exception as error:  # A builder raises errors of many kinds, with the compiler's whole output.
        raise BuildError(f"{builder.name} did not build ({str(error).strip().splitlines()[0][:200]})") from error


@contextmanager
def _announced_if_slow(name: str, folder: Path) -> Iterator[None]:
    """Logs a build notice if loading is slow. It uses a timer because only ninja knows whether a build is needed."""
    message = f"dszero: building DeepSpeed's {name} op in {folder}. That takes minutes, once."
    timer = threading.Timer(_SECONDS_TO_LOAD, _log.info, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


_LACKS = {"async_io": "libaio is missing: install libaio-dev, or libaio-devel"}
