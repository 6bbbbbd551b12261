"""--stacks: a span for every Python call on the recording thread.

torch has a tracer for this, but it hooks every thread, prints warnings, and throws C++ exceptions
into the job, as for a file name that is not UTF-8. This one can only lose its own spans.

It does not go through `sys.setprofile`. Up to Python 3.12, that copies a frame's variables before
it calls the profile function, and writes them back afterwards. Whatever another thread or a signal
handler has assigned to a closure variable in between is lost.
"""

from __future__ import annotations

import ctypes
import sys
from time import time_ns
from types import CodeType, FrameType
from typing import Any

from profd.agent._process import guard, stacks
from profd.agent._process.threads import get_native_id
from profd.agent._shared.installed import marked
from profd.agent._shared.paths import AGENT_FILES
from profd.agent._spans import span_log

_CATEGORY = "python_function"
_UNNAMED = -1  # the agent's own calls
_CALL, _RETURN, _C_CALL = 0, 3, 4  # the other events end a call of C
_C_INT = 0xFFFF_FFFF


class CallTracer:
    """Call its methods only on the recording thread."""

    def __init__(self, log: span_log.SpanLog) -> None:
        self._log = log
        self._tid = get_native_id()
        self._names: dict[CodeType | str, int] = {}
        self._open: list[tuple[int, int, int]] = []  # frame id (0 for C), name, start

    @staticmethod
    def available() -> bool:
        """A thread can have only one profile function, and the job's own takes priority."""
        return sys.getprofile() is None

    def start(self) -> None:
        now, frames = time_ns(), list(stacks.walk_frames(sys._getframe()))
        self._open = [(id(frame), self._name(frame.f_code), now) for frame in reversed(frames)]
        self._install()

    def stop(self) -> None:
        self.uninstall()
        self._close(0)

    def uninstall(self) -> None:
        if sys.getprofile() is self:
            sys.setprofile(None)

    @guard.uncompiled
    def _install(self) -> None:
        """Python calls a C profile function as `(self, frame, event, arg)`.

        PySequence_SetSlice takes that as `self[frame:event] = arg`, with the frame's address. A
        ctypes callback would print and lose what a signal handler raises inside it.
        """
        sys.setprofile(None)  # if an audit hook forbids it, this raises where the next would print
        install = ctypes.pythonapi["PyEval_SetProfile"]
        install.restype = None
        install(ctypes.pythonapi["PySequence_SetSlice"], ctypes.py_object(self))

    @guard.uncompiled
    def __call__(self, *_: object) -> None:
        """The job has restored what `sys.getprofile` gave it."""
        if self._open:
            self._install()
        else:
            self.uninstall()

    @guard.uncompiled
    def __setitem__(self, where: slice, arg: Any = None) -> None:
        calls, frame, event = self._open, where.start, where.stop & _C_INT
        try:
            if span_log.active is not self._log:  # another thread has halted the capture
                self.uninstall()
            elif event == _CALL:
                code = sys._getframe(1).f_code
                calls.append((frame, self._names.get(code) or self._name(code), time_ns()))
            elif event == _C_CALL:
                ours = not calls or calls[-1][1] == _UNNAMED
                name = _UNNAMED if ours else self._names.get(arg.__name__)
                calls.append((0, name or self._name(arg.__name__), time_ns()))
            elif calls and calls[-1][0] == (frame if event == _RETURN else 0):
                _, name, start = calls.pop()
                if name != _UNNAMED:
                    self._log.span(name, start, time_ns(), self._tid)
                if not calls and event == _RETURN and _is_the_program(sys._getframe(1)):
                    self.uninstall()  # or it would run inside the job's exit handlers
            elif event == _RETURN:
                self._unwind(frame)
        except RecursionError:
            pass
        except Exception as error:
            if guard.raised_by_signal_handler(error):
                raise
            self.uninstall()
            guard.fail(error)

    __delitem__ = __setitem__  # for an event with no `arg`

    @guard.uncompiled
    def _name(self, callee: CodeType | str) -> int:
        return self._new_name(callee) or _UNNAMED

    @guard.shield
    def _new_name(self, callee: CodeType | str) -> int:
        """Names are like those of torch's tracer, which other tools know."""
        if isinstance(callee, str):
            name = self._log.name(f"<built-in {callee}>", _CATEGORY)
        elif callee.co_filename.startswith(AGENT_FILES):
            name = _UNNAMED
        else:
            file = marked(callee.co_filename).rpartition("-packages/")[2]
            name = self._log.name(f"{file}({callee.co_firstlineno}): {callee.co_name}", _CATEGORY)
        self._names[callee] = name
        return name

    @guard.shield
    def _unwind(self, frame: int) -> None:
        """Handle a return from an outer call, as happens after a switch between greenlets."""
        depths = [depth for depth, call in enumerate(self._open) if call[0] == frame]
        if depths:
            self._close(depths[-1])

    def _close(self, depth: int) -> None:
        now = time_ns()
        for _, name, start in self._open[depth:]:
            if name != _UNNAMED:
                self._log.span(name, start, now, self._tid)
        del self._open[depth:]


@guard.uncompiled
def _is_the_program(frame: FrameType) -> bool:
    return frame.f_back is None and frame.f_code.co_name in stacks.TOP_LEVEL
