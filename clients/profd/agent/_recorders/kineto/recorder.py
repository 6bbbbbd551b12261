"""Kineto, the library under torch's profiler, as a `Recorder`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from types import FrameType
from typing import Any

import torch

from profd.agent._plan.request import Request
from profd.agent._process import guard, threads
from profd.agent._process.patches import Patches
from profd.agent._process.pytorch import destructors, features
from profd.agent._recorders.kineto import gpu, open_scopes, profiler
from profd.agent._recorders.kineto.annotations import Annotations
from profd.agent._recorders.kineto.native import LIBRARY
from profd.agent._recorders.kineto.scratch import Save, Scratch
from profd.agent._recorders.kineto.user_profiler import UserProfiler
from profd.agent._recorders.recorder import Recorder, RecorderResult
from profd.agent._shared import reasons
from profd.agent._spans.span_log import SpanLog

# What finishing adds to the memory of each operator, at its peak.
_OPERATOR_BYTES = 1_700
_SHAPES_BYTES = 2_700
_ALLOCATIONS_BYTES = 1_500
# Events that cannot be counted, such as kernels and allocations, only show as growth of the
# process. Finishing adds this many times as much.
_GROWTH_FACTOR = 8

_DROPPED = "The trace was dropped, because finishing it could have crashed the job:"
_HELD_BY_THREAD = (
    reasons.COLLECTIVE_PENDING,
    f"{_DROPPED} a collective or a forked task from the window has not ended, or the job still "
    "holds its handle. Try again, or try other steps with --start-step.",
)
_HELD_BY_SCOPE = (
    reasons.SCOPE_OPEN,
    f"{_DROPPED} an operator or autograd Function that began in the window is still running, and "
    "takes steps inside. Call agent.step() in the outer loop, or use --sample.",
)
_BUFFERS_FULL = (
    reasons.DEVICE_BUFFERS_FULL,
    "CUPTI's buffers filled up, so later kernels are missing. Ask for fewer steps.",
)


class KinetoBackend:
    """Kineto's state in a process, which its forked children inherit."""

    def __init__(self, options: Mapping[str, Any], yield_to_user: Callable[[], bool]) -> None:
        """`options` are those of `agent.start`. `yield_to_user` is for `UserProfiler`."""
        self._options = options
        self.user_profiler = UserProfiler(yield_to_user)

    def refusal(self) -> str:
        if torch.autograd.kineto_available():
            return ""
        return "its torch was built without Kineto, the profiler's library. Use an official build"

    def inline_was_chosen(self) -> bool:
        return (
            bool(self._options.get("inline_finish")) or os.environ.get("PROFD_FINISH") == "inline"
        )

    def inline_reason(self) -> str:
        """Why Kineto will pause the job in every capture; empty if it will not."""
        if self.inline_was_chosen():
            return "the job was started with an inline finish"
        return LIBRARY.unusable

    def new_recorder(self, request: Request, log: SpanLog) -> Recorder:
        return KinetoRecorder(request, log, self)

    def after_fork(self) -> None:
        if profiler.kineto_started:
            destructors.suspend_for_good()


class KinetoRecorder(Recorder):
    name = "kineto"
    uses_profiler = True

    def __init__(self, request: Request, log: SpanLog, kineto: KinetoBackend) -> None:
        inline_reason = kineto.inline_reason()
        self._countable = LIBRARY.operators() is not None and not gpu.is_wanted(request)
        self.growth_factor = 0 if self._countable and not request.memory else _GROWTH_FACTOR
        self._request = request
        self._log = log
        self._share_callback = not (inline_reason or features.problem(features.SHARED_CALLBACK))
        asked = "--inline-finish asked for that" if request.inline_finish else ""
        self._inline_reason = inline_reason or asked
        self._user_profiler = kineto.user_profiler
        self._profiler: profiler.Profiler | None = None
        self._scratch = Scratch(may_wait=not self._inline_reason)
        self._annotations = Annotations(request, log)

    def arm(self, patches: Patches) -> None:
        open_scopes.torch_code()
        self._annotations.track_record_functions(patches)

    def default_warmup(self) -> int:
        return 1 if gpu.is_wanted(self._request) else 0  # CUPTI starts slowly

    def start(self) -> bool:
        if self._profiler is None:
            self._profiler = profiler.Profiler(
                self._request, inline=bool(self._inline_reason), share_callback=self._share_callback
            )
        if not self._profiler.started and (self._user_profiler.active or profiler.enabled_here()):
            return False
        self._profiler.start()
        self._annotations.thread = threads.get_ident()
        return True

    def resume(self) -> None:
        assert self._profiler is not None
        self._profiler.resume()

    def pause(self) -> None:
        assert self._profiler is not None
        self._profiler.pause()

    def halt(self) -> bool:
        return self._profiler is not None and self._profiler.halt()

    def can_switch(self) -> bool:
        return not gpu.capturing_graph()

    def can_leave(self, overdue: bool) -> bool:
        run = self._profiler
        return run is None or (not run.must_stay() if overdue else run.drained())

    def open_span(self, name: int, kind: str) -> object | None:
        return self._annotations.open(name, kind)

    def close_span(self, span: Any) -> None:
        self._annotations.close(span)

    def leave(self, keep: Callable[[], bool]) -> None:
        # If a signal handler interrupts this, stay: a scope left open would crash a later capture.
        with suppress(Exception) if guard.failure else nullcontext():
            self._annotations.close_all()
        if self._profiler is not None and self._profiler.started:
            self._profiler.leave(partial(self._destination, keep))

    def finish(self, keep: Callable[[], bool]) -> RecorderResult:
        run, recording = self._profiler, RecorderResult()
        if run is None:
            return recording
        try:
            if run.started:
                run.finish(partial(self._destination, keep))
            trace = self._scratch.take()
        finally:
            self._scratch.close()
        recording.abandoned = run.abandoned
        recording.inline_reason = self._inline_reason if run.inline else ""
        recording.empty = self._countable and not run.operators()
        recording.slowdown_advice = run.gpu.slowdown_advice
        if trace is not None:
            recording.files[trace] = "kineto"
        if run.held_by_thread or run.held_by_scope:
            recording.failure = _HELD_BY_SCOPE if run.held_by_scope else _HELD_BY_THREAD
        elif trace is None:
            recording.failure = (reasons.SAVE_FAILED, f"The trace is lost: {self._scratch.problem}")
        if run.truncated:
            recording.gap = _BUFFERS_FULL
        if run.gpu.note:
            recording.notes.append(run.gpu.note)
        if run.gpu.in_use:
            self._log.line("device", runtime=run.gpu.runtime, requested=run.gpu.requested)
        return recording

    def memory(self) -> tuple[int, int]:
        request, operators = self._request, self._operators()
        extra = _SHAPES_BYTES if request.shapes else 0
        if request.memory:
            extra += _ALLOCATIONS_BYTES
        return operators * profiler.RECORDED_OPERATOR_BYTES, operators * (_OPERATOR_BYTES + extra)

    def can_interrupt(self, frame: FrameType) -> bool:
        return open_scopes.safe_to_interrupt(frame) and self.can_switch()

    def abandon(self) -> None:
        if self._profiler is not None:
            self._profiler.abandoned = True
            self._profiler.halt()

    def remove_files(self) -> None:
        self._scratch.unlink()

    def after_fork(self) -> None:
        self._annotations.thread = 0
        if self._profiler is not None:
            self._profiler.leave_forked_child()

    def _operators(self) -> int:
        return 0 if self._profiler is None else self._profiler.operators()

    def _destination(self, keep: Callable[[], bool]) -> Save | None:
        return self._scratch.create(self._operators()) if keep() else None
