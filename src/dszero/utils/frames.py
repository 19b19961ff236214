"""Finds the user's own code on the stack, for error messages."""

import site
import sys
import sysconfig
from pathlib import Path
from types import FrameType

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
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
