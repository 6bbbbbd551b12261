"""Captures that use the ring: alone, or beside Kineto for the threads that Kineto cannot see."""

from __future__ import annotations

import errno
import posix
from collections.abc import Callable
from types import FrameType
from typing import Any

from profd.agent._plan.request import Request
from profd.agent._process.descriptors import Descriptor
from profd.agent._process.patches import Patches
from profd.agent._process.pytorch import features
from profd.agent._recorders.kineto import gpu
from profd.agent._recorders.kineto.recorder import KinetoBackend, KinetoRecorder
from profd.agent._recorders.kineto.scratch import NO_DESCRIPTORS
from profd.agent._recorders.recorder import RecorderResult
from profd.agent._recorders.ring import layout
from profd.agent._recorders.ring.always_on import AlwaysOn
from profd.agent._recorders.ring.compiler_spans import record_compiler_spans
from profd.agent._shared import reasons
from profd.agent._spans.span_log import SpanLog


class RingWindow:
    """One capture's part of the ring. If it outgrows the ring, the daemon copies it as it goes."""

    def __init__(self, request: Request, log: SpanLog, ring: AlwaysOn) -> None:
        self.first_chunks: list[int] = []
        """Where it begins in each ring. Empty until it has begun."""
        self._log = log
        self._ring = ring
        self._operators = request.scopes != ("user",)
        self._repeats = request.plan.repeat > 1
        self._stops: list[int] = []

    def resume(self) -> None:
        if not self.first_chunks:
            self.first_chunks = [self._ring.native.fence(ring.id) for ring in layout.RINGS]
        self._ring.hold(self._operators)

    def pause(self) -> None:
        """Past steps keep their operators, except between repeats, where they fill the window."""
        self._ring.hold(False if self._repeats and self.first_chunks else None)

    def close(self) -> None:
        self._ring.release()
        self._stops = self._stops or list(map(self._ring.memory.next_chunk, layout.RINGS))

    def is_full(self) -> bool:
        return sum(self._chunks()) * layout.CHUNK_BYTES > layout.MAX_WINDOW_BYTES

    def bytes_to_save(self) -> int:
        sizes = (ring.chunks for ring in layout.RINGS)
        return sum(map(min, self._chunks(), sizes)) * layout.CHUNK_BYTES

    def _chunks(self) -> list[int]:
        """How many the window has in each ring."""
        stops = self._stops or map(self._ring.memory.next_chunk, layout.RINGS)
        return [stop - first for first, stop in zip(self.first_chunks, stops, strict=False)]

    def save(self, recording: RecorderResult) -> None:
        """Copy what the ring still holds, so that it can wait for a daemon like any other trace."""
        if not self.first_chunks:
            return
        recording.empty = not self._chunks()[layout.OPERATORS.id]
        try:
            file = Descriptor.in_memory("profd-window")
            recording.files[file] = "ring"
            for ring, first, stop in zip(layout.RINGS, self.first_chunks, self._stops, strict=True):
                for section in self._ring.memory.sections(ring, first, stop):
                    while section:
                        section = section[posix.write(file.fileno(), section) :]
        except OSError as error:
            problem = NO_DESCRIPTORS if error.errno == errno.EMFILE else f"{error.strerror}."
            recording.failure = (reasons.SAVE_FAILED, f"The trace is lost: {problem}")
            return
        self._log.line(
            "ring",
            clock_offset=self._ring.clock_offset(),
            first_chunks=self.first_chunks,
            next_chunks=self._stops,
        )


class RingRecorder:
    """Spans of the agent's own are timed in Python, on whichever thread runs them."""

    name = "ring"
    uses_profiler = False
    growth_factor = 0

    def __init__(self, request: Request, log: SpanLog, ring: AlwaysOn) -> None:
        self._window = RingWindow(request, log, ring)
        self._log = log
        self._native = ring.native

    def first_chunks(self) -> list[int]:
        return self._window.first_chunks

    def is_full(self) -> bool:
        return self._window.is_full()

    def arm(self, patches: Patches) -> None:
        if not features.problem(features.COMPILER_SPANS):
            record_compiler_spans(patches, self._native)

    def default_warmup(self) -> int:
        return 0

    def start(self) -> bool:
        return True

    def resume(self) -> None:
        self._window.resume()

    def pause(self) -> None:
        self._window.pause()

    def halt(self) -> bool:
        return False  # no need: any thread may leave

    def can_switch(self) -> bool:
        return True

    def can_leave(self, overdue: bool) -> bool:
        return True

    def open_span(self, name: int, kind: str) -> object | None:
        return None

    def close_span(self, span: Any) -> None:
        pass

    def leave(self, keep: Callable[[], bool]) -> None:
        self._window.close()

    def finish(self, keep: Callable[[], bool]) -> RecorderResult:
        recording = RecorderResult()
        if keep():
            self._window.save(recording)
        if runtime := gpu.runtime_in_use():
            self._log.line("device", runtime=runtime, requested=False)
        return recording

    def memory(self) -> tuple[int, int]:
        return 0, self._window.bytes_to_save()

    def can_interrupt(self, frame: FrameType) -> bool:
        return True

    def abandon(self) -> None:
        pass

    def remove_files(self) -> None:
        pass

    def after_fork(self) -> None:
        pass


class KinetoWithRing(KinetoRecorder):
    """The reader takes from the ring only those threads of which Kineto has recorded nothing."""

    def __init__(
        self, request: Request, log: SpanLog, kineto: KinetoBackend, ring: AlwaysOn
    ) -> None:
        super().__init__(request, log, kineto)
        self._window = RingWindow(request, log, ring)

    def first_chunks(self) -> list[int]:
        return self._window.first_chunks

    def is_full(self) -> bool:
        return self._window.is_full()

    def memory(self) -> tuple[int, int]:
        recorded, to_finish = super().memory()
        return recorded, to_finish + self._window.bytes_to_save()

    def resume(self) -> None:
        self._window.resume()
        super().resume()

    def pause(self) -> None:
        super().pause()
        self._window.pause()

    def halt(self) -> bool:
        if halted := super().halt():
            self._window.close()
        return halted

    def leave(self, keep: Callable[[], bool]) -> None:
        self._window.close()
        super().leave(keep)

    def finish(self, keep: Callable[[], bool]) -> RecorderResult:
        ring = RecorderResult()
        if keep():
            self._window.save(ring)  # first, since Kineto takes long and the ring goes on
        recording = super().finish(keep)
        if ring.failure:
            recording.notes.append("Threads that Kineto does not record could not be saved.")
        if recording.files and not ring.failure:
            recording.files.update(ring.files)
        else:
            for file in ring.files:
                file.close()
        return recording
