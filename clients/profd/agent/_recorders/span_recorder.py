"""Records what Python can time: named scopes, the input pipeline and garbage collections.

A process records for one capture at a time, as a trainer or as a DataLoader worker. Both use this
class, and nothing else sets `span_log.active` or the sink of scopes.
"""

from __future__ import annotations

from time import time_ns
from typing import TYPE_CHECKING, Any

from profd.agent._process.gc_timing import GcEvents
from profd.agent._process.patches import Patches
from profd.agent._spans import scopes, span_log

if TYPE_CHECKING:
    from collections.abc import Callable

    from profd.agent._plan.request import Request
    from profd.agent._recorders.recorder import Recorder


class SpanRecorder:
    def __init__(self, request: Request, log: span_log.SpanLog, operators: Recorder | None) -> None:
        """Spans go into the `operators` recorder where it takes them, and into `log` otherwise."""
        self.patches = Patches()
        """Changes to torch that `uninstall` undoes."""
        self.notes: list[str] = []
        """What `install` had to leave out."""
        self.longest_collections: dict[int, int] = {}
        """In nanoseconds, by the native id of the thread that ran it."""
        self._request = request
        self._log = log
        self._operators = operators
        self._gc_events = GcEvents()

    @property
    def active(self) -> bool:
        return span_log.active is self._log

    def install(
        self, sink: scopes.ScopeSink | None = None, after_fetch: Callable[[], None] = lambda: None
    ) -> None:
        """Hook into the job, which must have imported torch. A `sink` sees each scope first."""
        # It needs torch. The controller has loaded it by now, so this reads no file.
        from profd.agent._recorders import input_pipeline

        if not input_pipeline.install(self.patches, after_fetch):
            self.notes.append(input_pipeline.UNRECORDED)
        scopes.set_sink(sink or self)
        self._gc_events.start()

    def uninstall(self) -> None:
        self.pause()
        scopes.set_sink(None)
        self._gc_events.stop()
        self.patches.undo()

    def resume(self) -> None:
        span_log.active = self._log

    def pause(self) -> None:
        span_log.active = None

    def log_collections(self) -> None:
        """Move the garbage collections that have ended since the last call into the log."""
        for start, end, tid in self._gc_events.drain():
            self._log.span(self._log.name("garbage collection", "gc"), start, end, tid)
            self.longest_collections[tid] = max(self.longest_collections.get(tid, 0), end - start)

    def open_scope(self, name: str, kind: str, metadata: dict[str, Any] | None) -> object | None:
        if not (self.active and self._request.selects(name, kind)):
            return None
        return self.open_span(self._log.name(name, scopes.CATEGORIES[kind], metadata), kind)

    def open_span(self, name: int, kind: str = "") -> object:
        nested = None if self._operators is None else self._operators.open_span(name, kind)
        return _TimedSpan(name) if nested is None else nested

    def close_span(self, span: object) -> None:
        if isinstance(span, _TimedSpan):
            self._log.span(span.name, span.start, time_ns())
        elif self._operators is not None:
            self._operators.close_span(span)


class _TimedSpan:
    def __init__(self, name: int) -> None:
        self.name = name
        self.start = time_ns()
