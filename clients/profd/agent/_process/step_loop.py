"""Knows which `for` loop of the job's takes the steps, to tell whether a rank has left it."""

from __future__ import annotations

import sys
from functools import lru_cache
from types import CodeType, FrameType

from profd.agent._process import guard, stacks
from profd.agent._shared.paths import is_own

_EVERY = 16

loop: tuple[CodeType, range] | None = None
"""Its function, and the offsets of its bytecode."""
is_wanted = False


@guard.uncompiled
def is_due(steps: int) -> bool:
    """It is found again and again, as a job may warm up in one loop and train in another."""
    return is_wanted and (steps < _EVERY or not steps % _EVERY)


def find() -> None:
    """On the thread that is ending a step."""
    global loop
    for frame in stacks.walk_frames(sys._getframe()):
        loops = _loops(frame.f_code) if is_own(frame.f_code.co_filename) else ()
        if around := [offsets for offsets in loops if frame.f_lasti in offsets]:
            loop = loop if loop == (found := (frame.f_code, around[-1])) else found
            return
    loop = None


def is_outside(innermost: FrameType) -> bool:
    """False too if no loop is known."""
    if loop is None:
        return False
    code, offsets = loop
    return not any(f.f_code == code and f.f_lasti in offsets for f in stacks.walk_frames(innermost))


@lru_cache(maxsize=64)
def _loops(code: CodeType) -> list[range]:
    """Outer ones first. `FOR_ITER` has its loop's length, and `dis` would take milliseconds."""
    names = sys.modules["opcode"].opmap  # torch has imported it
    operations, arguments = code.co_code[::2], code.co_code[1::2]
    found, at = [], -1
    while (at := operations.find(names["FOR_ITER"], at + 1)) >= 0:
        first = at
        while operations[first - 1] == names["EXTENDED_ARG"]:
            first -= 1
        length = int.from_bytes(arguments[first : at + 1], "big")
        found.append(range(2 * at, 2 * (at + 1 + length)))
    return found
