"""Tells whether the recording thread may be inside a scope that torch's C++ has opened.

`Function.apply`, a custom operator, a compiled region and TorchScript each open a scope and then
run Python, which may take many steps. The agent cannot close such a scope. If it closes after its
events are freed, during any later profile, it writes to freed memory.

With no frame of torch's on the native stack, no such scope is open. Otherwise, what matters is
whether the call began while recording. So the agent tags the Python frames that are running when it
starts and when it pauses. A reference to them would keep their tensors alive.
"""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache
from types import FrameType

import torch

from profd.agent._process import guard, stacks
from profd.agent._process.pytorch import imports
from profd.agent._process.pytorch.autograd import in_backward
from profd.agent._recorders.kineto.native import LIBC
from profd.agent._shared.paths import AGENT_FILES

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PLAIN_PYTHON = tuple(_TORCH + part for part in ("nn/", "optim/", "utils/data/", "utils/_cont"))
"""The parts of torch that open no scope in C++ around the Python that they call."""
_COMPILED_CALL = _TORCH + "_dynamo/eval_frame.py"
_MAX_NATIVE_FRAMES = 4096


class _Tag:
    """Stored as a frame's trace function, which Python calls only if a debugger starts tracing."""

    @guard.uncompiled
    def __call__(self, *_: object) -> None:
        return None


class OpenScopes:
    """Call it on the recording thread."""

    def __init__(self) -> None:
        self._before, self._during = _Tag(), _Tag()
        self._paused = self._started_inside_torch = False

    def on_start(self) -> None:
        self._started_inside_torch = _torch_is_on_native_stack()
        for frame in _job_frames():
            if frame.f_trace is None or isinstance(frame.f_trace, _Tag):
                frame.f_trace = self._before

    def on_resume(self) -> None:
        self._paused = False

    def on_pause(self) -> None:
        for frame in _job_frames():
            if frame.f_trace is None:
                frame.f_trace = self._during
        self._paused = True

    def on_leave(self) -> None:
        for frame in _job_frames():
            if isinstance(frame.f_trace, _Tag):
                frame.f_trace = None

    def may_be_open(self) -> bool:
        if not _torch_is_on_native_stack():
            return False
        frames = _job_frames()
        recent = [depth for depth, frame in enumerate(frames) if self._began_in_window(frame)]
        # A compiled step that began after the pause also puts torch there, and records nothing.
        inner = frames[: recent[0]] if recent else frames
        compiled = any(frame.f_code.co_filename == _COMPILED_CALL for frame in inner)
        if recent:
            return not (compiled and _all_plain_python(frames[recent[0] :]))
        return not (compiled or self._started_inside_torch)  # a loop in TorchScript has no frame

    def _began_in_window(self, frame: FrameType) -> bool:
        """A frame that a debugger traces cannot be tagged, so it counts."""
        return frame.f_trace is not self._before and not (frame.f_trace is None and self._paused)


def safe_to_interrupt(frame: FrameType) -> bool:
    """Whether a thread that was stopped between two bytecodes may start or leave the profiler."""
    return not in_backward() and _all_plain_python(list(stacks.walk_frames(frame)))


@cache
def torch_code() -> list[range]:
    """The addresses of libtorch's machine code. Call it ahead of time, as it reads a file."""
    found = imports.mappings(lambda line: b"/libtorch" in line)
    return [addresses for addresses, rights in found if b"x" in rights]


def _torch_is_on_native_stack() -> bool:
    """Where the native stack cannot be read, the Python frames must do."""
    addresses = (ctypes.c_size_t * _MAX_NATIVE_FRAMES)()
    backtrace = getattr(LIBC, "backtrace", None)  # musl has none
    count = backtrace(addresses, _MAX_NATIVE_FRAMES) if backtrace and not _on_greenlet() else 0
    if not 0 < count < _MAX_NATIVE_FRAMES:
        return not _all_plain_python(_job_frames())
    return any(address in code for code in torch_code() for address in addresses[:count])


def _on_greenlet() -> bool:
    """A greenlet's stack begins among the leftovers of others, and unwinding into those crashes."""
    current = getattr(sys.modules.get("greenlet"), "getcurrent", None)
    return current is not None and current().parent is not None


def _all_plain_python(frames: list[FrameType]) -> bool:
    forwards = _custom_forwards()
    return not any(
        code.co_filename.startswith("<frozen importlib")
        or id(code) in forwards
        or code.co_name == "__torch_dispatch__"
        or (code.co_filename.startswith(_TORCH) and not code.co_filename.startswith(_PLAIN_PYTHON))
        for code in (frame.f_code for frame in frames)
    )


def _custom_forwards() -> set[int]:
    """The code of each autograd Function, by id. From torch 2.14 on, `apply` has no frame."""
    found, classes = set(), [torch.autograd.Function]
    for cls in classes:
        classes += type.__subclasses__(cls)
        found.add(id(getattr(cls.forward, "__code__", None)))
    return found


def _job_frames() -> list[FrameType]:
    """Innermost first."""
    frames = stacks.walk_frames(sys._getframe(1))
    return [frame for frame in frames if not frame.f_code.co_filename.startswith(AGENT_FILES)]
