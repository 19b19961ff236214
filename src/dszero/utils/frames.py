"""Finds the user's own code on the stack, for error messages."""

import inspect
import site
import sysconfig
import traceback
from pathlib import Path

_OURS = str(Path(__file__).parents[1])
LIBRARIES = (*site.getsitepackages(), sysconfig.get_path("stdlib"), _OURS, "<")
_PLUMBING = (
    "dszero.",
    "torch.",
    "deepspeed.",
    "copy",
    "contextlib",
    "pickle",
    "lightning.",
    "lightning_",
    "pytorch_lightning.",
)


def calling_line() -> str:
    """Returns the innermost line that is outside torch, Lightning, DeepSpeed and dszero, as `file:line`."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if not frame.f_globals.get("__name__", "").startswith(_PLUMBING):
            return f"{frame.f_code.co_filename}:{line}"
    return ""
