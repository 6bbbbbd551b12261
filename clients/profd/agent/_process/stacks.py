"""Reads the stacks of the job's threads."""

from __future__ import annotations

import sys
from _weakref import ref
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, chain, islice, repeat, takewhile
from operator import attrgetter, methodcaller
from types import CodeType, FrameType
from typing import Any

from profd.agent._process import guard, import_hooks
from profd.agent._process.threads import atomically, get_ident, idents, listed, main_ident, once
from profd.agent._shared.installed import marked
from profd.agent._shared.paths import AGENT_FILES, reported
from profd.agent._shared.paths import describe as describe
from profd.agent._shared.samples import Stack

TOP_LEVEL = ("<module>", "_run_module_as_main")
"""The functions with which a program's stack begins."""
_DEPTH = 400
_GENERATOR = 0x20
_SHOWN_DEPTH = 100
# Together these keep an answer within one message. Past them, a thread shows its innermost frame.
_MAX_FRAMES = 1500
_MAX_THREADS = 400
_MAX_TEXT = 200
_THREADS_AT_FORK = 32
_HUBS = ("/gevent/hub.py", "/eventlet/hubs/hub.py")

function_name: Callable[[CodeType], str] = attrgetter(
    "co_qualname" if sys.version_info >= (3, 11) else "co_name"
)

current_greenlet: Any = None
"""`greenlet.getcurrent`, once the job has imported gevent or eventlet."""
_training_greenlet: tuple[int, Callable[[], Any]] = (0, type(None))
"""Its thread, and a weak reference to it."""

Positions = list[tuple[CodeType, int | None]]
"""The code and line of each frame, innermost first."""
parents_threads: dict[int, tuple[int, str, Positions]] = {}
"""In a forked child, by ident: the native id, name and place of each that was left behind."""
_at_last_fork = parents_threads


def walk_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


@guard.uncompiled
def note_greenlet(ident: int) -> None:
    """Remember that this greenlet takes the steps. Call it only if `current_greenlet` is set."""
    global _training_greenlet
    _training_greenlet = ident, ref(current_greenlet())


@guard.shield
def _follow_greenlets() -> None:
    global current_greenlet
    greenlet: Any = sys.modules.get("greenlet")
    # From Python 3.12 on, it is unsafe to walk the frames that an older greenlet has suspended.
    if greenlet and (sys.version_info < (3, 12) or not greenlet.__version__.startswith("3.0.")):
        current_greenlet = greenlet.getcurrent


def stack_of(ident: int, before_entry: bool = False) -> Stack:
    """The job's frames on a thread, by its ident; empty if there is no such thread.

    With `before_entry`, a function that has only just been entered is left out.
    """
    positions = _positions(ident)
    entering = len(positions) > 1 and positions[0][1] in (None, positions[0][0].co_firstlineno)
    return to_stack(positions[before_entry and entering :])


def codes_of(ident: int) -> list[CodeType]:
    return [code for code, _ in _positions(ident)]


def frames_of(ident: int, code: CodeType | None = None) -> list[FrameType]:
    """A thread's frames, innermost first, or those that run this code.

    Let go of them at once: they hold its variables.
    """
    innermost = map(methodcaller("get", ident), once(sys._current_frames))
    found: list[FrameType] = atomically(partial(list, _outwards(innermost)))
    return [frame for frame in found if code is None or frame.f_code is code]


def generators(ident: int) -> list[str]:
    """The names of the generators on a thread's stack."""
    codes = (code for code, _ in _positions(ident) if code.co_flags & _GENERATOR)
    return [function_name(code) for code in codes]


def names_used(ident: int, function: str, file: str) -> tuple[str, ...] | None:
    """The globals and attributes that a function's code names. None if the thread has left it."""
    for code, _ in _positions(ident):
        if (function_name(code), marked(code.co_filename)) == (function, file):
            return code.co_names
    return None


def threads(training: int) -> dict[int, dict[str, Any]]:
    """By ident, a `Thread` message for each of the job's threads. This one comes first."""
    known, training = listed(), training or main_ident()
    found, room = {}, _MAX_FRAMES
    for ident in sorted(idents(), key=lambda ident: ident != training)[:_MAX_THREADS]:
        positions = _positions(ident)
        if positions and not positions[-1][0].co_filename.startswith(AGENT_FILES):
            stack = to_stack(positions)[-min(max(room, 1), _SHOWN_DEPTH) :]
            room -= len(stack)
            tid, name = known.get(ident, (0, ""))
            found[ident] = {
                "tid": tid,
                "name": name[:_MAX_TEXT],
                "training": ident == training,
                "frames": frames(stack),
            }
    return found


def before_fork() -> None:
    """The other threads will not be in the child, but the locks that they hold will."""
    global _at_last_fork
    others = [pair for pair in listed().items() if pair[0] != get_ident()][:_THREADS_AT_FORK]
    _at_last_fork = {ident: (tid, name, _positions(ident)) for ident, (tid, name) in others}


def in_forked_child() -> None:
    global parents_threads
    parents_threads = _at_last_fork


def frames(stack: Stack) -> list[dict[str, Any]]:
    """A stack as `Frame` messages."""
    return [
        {"function": name[:_MAX_TEXT], "file": marked(file)[-_MAX_TEXT:], "line": max(line, 0)}
        for name, file, line in stack[-_SHOWN_DEPTH:]
    ]


def to_stack(positions: Positions) -> Stack:
    return tuple(
        (function_name(code), file, line or code.co_firstlineno)
        for code, line in reversed(positions)
        if (file := reported(code.co_filename)) is not None
    )


def _positions(ident: int) -> Positions:
    """While a thread's greenlets all wait, it runs their hub. The one that takes steps is shown."""
    running = _walk(map(methodcaller("get", ident), once(sys._current_frames)))
    thread, greenlet = _training_greenlet
    if thread == ident and running and running[-1][0].co_filename.endswith(_HUBS):
        return _walk(map(attrgetter("gr_frame"), filter(None, once(greenlet)))) or running
    return running


def _walk(innermost: Iterator[FrameType | None]) -> Positions:
    return atomically(partial(list, map(attrgetter("f_code", "f_lineno"), _outwards(innermost))))


def _outwards(innermost: Iterator[FrameType | None]) -> Iterator[FrameType]:
    start: Any = chain(islice(chain(innermost, (None,)), 1), repeat("f_back", _DEPTH))
    walk: Any = accumulate(start, getattr)
    return takewhile(bool, walk)


import_hooks.when_imported("gevent", _follow_greenlets)
import_hooks.when_imported("eventlet", _follow_greenlets)
