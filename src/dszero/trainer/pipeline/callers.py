"""Looks at the user's code that has called torch."""

import dis
import functools
import sys
from types import CodeType, FrameType


def caller() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith((f"{__package__}.", "torch.")):
        frame = frame.f_back
    return frame


def is_written_out(number: float) -> bool:
    """Whether the caller's code has this operand as it is, like the 2 of `loss / 2`, and has not computed it."""
    frame = caller()
    return number in _constant_operands(frame.f_code, frame.f_lasti)


@functools.lru_cache(256)
def _constant_operands(code: CodeType, offset: int) -> list[object]:
    before = [each for each in dis.get_instructions(code) if each.offset < offset]
    if before[-1].opname == "PRECALL":
        before.pop()
    right, depth = before[-1], 0
    while len(before) > 1 and depth < 1:  # Back over the right operand, to where the left one ends.
        last = before.pop()
        depth += dis.stack_effect(last.opcode, last.arg)
    return [each.argval for each in (before[-1], right) if each.opname in ("LOAD_CONST", "LOAD_SMALL_INT")]
