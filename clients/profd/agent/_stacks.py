"""Looks at what the job's threads are running."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, chain, compress, islice, repeat, takewhile
from operator import attrgetter, methodcaller
from types import CodeType, FrameType
from typing import Any

Stack = tuple[tuple[str, str, int], ...]
"""Function, file and line of each frame, outermost first."""

_DEPTH = 100
_AGENT = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def stack_of(ident: int) -> Stack:
    """The job's frames on a thread, by its `threading` ident; empty if there is no such thread."""
    return tuple(
        (getattr(code, "co_qualname", code.co_name), code.co_filename, line or code.co_firstlineno)
        for code, line in reversed(_places(ident))
        if not code.co_filename.startswith(_AGENT)
    )


def _places(ident: int) -> list[tuple[CodeType, int | None]]:
    """The code and line of each frame, innermost first, read without ever letting go of the GIL.

    Before Python 3.12, a look at a frame can start a collection, whose finalisers let the other
    thread run and free the frame that is being read: a crash. So the collector is off for the
    walk, and all of it is driven from C, where no other thread gets to see that.
    """
    if sys.version_info[:3] == (3, 11, 0):  # it shows frames that are being torn down
        return []
    innermost = islice(map(methodcaller("get", ident), iter(sys._current_frames, None)), 1)
    frames: Any = accumulate(chain(innermost, repeat("f_back", _DEPTH)), getattr)
    walk: Any = partial(list, map(attrgetter("f_code", "f_lineno"), takewhile(bool, frames)))
    # The collector is turned on again only if it was on at the start of this same C call.
    was_on: list[bool] = []
    note = partial(was_on.extend, islice(iter(gc.isenabled, None), 1))
    steps = chain((note, gc.disable, walk), compress((gc.enable,), was_on))
    try:
        return list(map(methodcaller("__call__"), steps))[2]  # type: ignore[no-any-return]
    except BaseException:
        if was_on == [True]:
            gc.enable()
        raise


def describe(stack: Stack) -> str:
    """The innermost frame that is the user's own code, else the innermost of all."""
    own = [frame for frame in stack if not _is_library(frame[1])]
    return "{} ({}:{})".format(*(own or stack)[-1]) if stack else ""


def _is_library(path: str) -> bool:
    return path.startswith((_STANDARD_LIBRARY, "<frozen")) or "-packages/" in path
