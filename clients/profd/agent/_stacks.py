"""Looks at what the job's threads are running."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterator
from operator import methodcaller
from types import FrameType

Stack = tuple[tuple[str, str, int], ...]
"""Function, file and line of each frame, outermost first."""

_DEPTH = 100
_AGENT = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def current_frames() -> dict[int, FrameType]:
    """Each thread's innermost frame, by its `threading` ident."""
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames()
    # Before 3.12 a collection can start inside this call, while it holds a lock that other
    # threads need, and deadlock. The four calls run from C, so no thread sees the collector off.
    calls = (gc.isenabled, gc.disable, sys._current_frames, gc.enable)
    was_enabled, _, frames, _ = map(methodcaller("__call__"), calls)
    if not was_enabled:
        gc.disable()
    return frames  # type: ignore[no-any-return]


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def stack_of(ident: int) -> Stack:
    """The job's frames on a thread; empty if there is no such thread."""
    frames = []
    for frame in outwards(current_frames().get(ident)):
        code = frame.f_code
        if not code.co_filename.startswith(_AGENT):
            name = getattr(code, "co_qualname", code.co_name)
            frames.append((name, code.co_filename, frame.f_lineno or code.co_firstlineno))
            if len(frames) == _DEPTH:
                break
    return tuple(reversed(frames))


def describe(stack: Stack) -> str:
    """The innermost frame that is the user's own code, else the innermost of all."""
    own = [frame for frame in stack if not _is_library(frame[1])]
    return "{} ({}:{})".format(*(own or stack)[-1]) if stack else ""


def _is_library(path: str) -> bool:
    return path.startswith((_STANDARD_LIBRARY, "<frozen")) or "-packages/" in path
