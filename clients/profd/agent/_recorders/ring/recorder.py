"""Captures that use the ring: alone, or beside Kineto for the threads that Kineto cannot see."""

from __future__ import annotations

import errno
import posix
from collections.abc import Callable

from profd.agent._plan.request import Request
from profd.agent._process.descriptors import Descriptor
from profd.agent._process.patches import Patches
from profd.agent._process.pytorch import features
from profd.agent._recorders.kineto import gpu
from profd.agent._recorders.kineto.recorder import KinetoBackend, KinetoRecorder
from profd.agent._recorders.kineto.scratch import NO_DESCRIPTORS
from profd.agent._recorders.recorder import Recorder, RecorderResult
from profd.agent._recorders.ring import layout
from profd.agent._recorders.ring.always_on import AlwaysOn
from profd.agent._recorders.ring.compiler_spans import record_compiler_spans
from profd.agent._shared import reasons
from profd.agent._spans.span_log import SpanLog


class RingRecorder(Recorder):
    """One capture's part of the ring. If it outgrows the ring, the daemon copies it as it goes."""

    name = "ring"

    def __init__(self, request: Request, log: SpanLog, ring: AlwaysOn) -> None:
        self._log = log
        self._ring = ring
        self._operators = request.scopes != ("user",)
        self._repeats = request.plan.repeat > 1
        self._firsts: list[int] = []
        """Where it begins in each ring. Empty until it has begun."""
        self._stops: list[int] = []

    def arm(self, patches: Patches) -> None:
        if not features.problem(features.COMPILER_SPANS):
            record_compiler_spans(patches, self._ring.native)

    def resume(self) -> None:
        if not self._firsts:
            self._firsts = [self._ring.native.fence(ring.id) for ring in layout.RINGS]
        self._ring.hold(self._operators)

    def pause(self) -> None:
        """Past steps keep their operators, except between repeats, where they fill the window."""
        self._ring.hold(False if self._repeats and self._firsts else None)

    def leave(self, keep: Callable[[], bool] = bool) -> None:
        self._ring.release()
        self._stops = self._stops or list(map(self._ring.memory.next_chunk, layout.RINGS))

    def finish(self, keep: Callable[[], bool]) -> RecorderResult:
        recording = self.save() if keep() else RecorderResult()
        if runtime := gpu.runtime_in_use():
            self._log.line("device", runtime=runtime, requested=False)
        return recording

    def first_chunks(self) -> list[int]:
        return self._firsts

    def is_full(self) -> bool:
        return sum(self._chunks()) * layout.CHUNK_BYTES > layout.MAX_WINDOW_BYTES

    def memory(self) -> tuple[int, int]:
        sizes = (ring.chunks for ring in layout.RINGS)
        return 0, sum(map(min, self._chunks(), sizes)) * layout.CHUNK_BYTES

    def _chunks(self) -> list[int]:
        """How many the window has in each ring."""
        stops = self._stops or map(self._ring.memory.next_chunk, layout.RINGS)
        return [stop - first for first, stop in zip(self._firsts, stops, strict=False)]

    def save(self) -> RecorderResult:
        """Copy what the ring still holds, so that it can wait for a daemon like any other trace."""
        recording = RecorderResult()
        if not self._firsts:
            return recording
        recording.empty = not self._chunks()[layout.OPERATORS.id]
        try:
            file = Descriptor.in_memory("profd-window")
            recording.files[file] = "ring"
            for ring, first, stop in zip(layout.RINGS, self._firsts, self._stops, strict=True):
                for section in self._ring.memory.sections(ring, first, stop):
                    while section:
                        section = section[posix.write(file.fileno(), section) :]
        except OSError as error:
            problem = NO_DESCRIPTORS if error.errno == errno.EMFILE else f"{error.strerror}."
            recording.failure = (reasons.SAVE_FAILED, f"The trace is lost: {problem}")
            return recording
        self._log.line(
            "ring",
            clock_offset=self._ring.clock_offset(),
            first_chunks=self._firsts,
            next_chunks=self._stops,
        )
        return recording


class KinetoWithRing(KinetoRecorder):
    """The reader takes from the ring only those threads of which Kineto has recorded nothing."""

    def __init__(
        self, request: Request, log: SpanLog, kineto: KinetoBackend, ring: AlwaysOn
    ) -> None:
        super().__init__(request, log, kineto)
        self._window = RingRecorder(request, log, ring)

    def first_chunks(self) -> list[int]:
        return self._window.first_chunks()

    def is_full(self) -> bool:
        return self._window.is_full()

    def memory(self) -> tuple[int, int]:
        recorded, to_finish = super().memory()
        return recorded, to_finish + self._window.memory()[1]

    def resume(self) -> None:
        self._window.resume()
        super().resume()

    def pause(self) -> None:
        super().pause()
        self._window.pause()

    def halt(self) -> bool:
        if halted := super().halt():
            self._window.leave()
        return halted

    def leave(self, keep: Callable[[], bool]) -> None:
        self._window.leave()
        super().leave(keep)

    def finish(self, keep: Callable[[], bool]) -> RecorderResult:
        # First, since Kineto takes long and the ring goes on.
        ring = self._window.save() if keep() else RecorderResult()
        recording = super().finish(keep)
        if ring.failure:
            recording.notes.append("Threads that Kineto does not record could not be saved.")
        if recording.files and not ring.failure:
            recording.files.update(ring.files)
        else:
            for file in ring.files:
                file.close()
        return recording
