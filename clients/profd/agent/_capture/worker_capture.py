"""A DataLoader worker's share of its trainer's capture: samples, and spans with --workers."""

from __future__ import annotations

import os
from time import monotonic
from typing import Any

from profd.agent._plan.request import Request
from profd.agent._process import identity, threads
from profd.agent._recorders.sampling.window import WindowSamples
from profd.agent._recorders.span_recorder import SpanRecorder
from profd.agent._spans.span_log import SpanLog

TICK_S = 0.01
MAX_LINES = 1_000_000
_FLUSH_S = 0.05


class WorkerCapture:
    """The daemon gets the span log at the start, because the worker may be gone by the end.

    A new child does not yet know whether it will be a worker. If it never is, it records nothing.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.log = SpanLog()
        self._spans = SpanRecorder(request, self.log, None)
        self._deadline = monotonic() + request.timeout_s
        self.samples: WindowSamples | None = None
        self._described = False
        self._flushed_at = 0.0

    def start(self) -> None:
        """Call it only once torch is imported."""
        if self.samples is None:
            self.samples = WindowSamples(self.log, TICK_S, _sampled_thread, other_threads=False)
            if self.request.workers:
                self._spans.install(self, after_fetch=self._flush)
                self._spans.resume()

    def stop(self) -> None:
        if self.samples is not None and self.request.workers:
            self._spans.uninstall()

    def tick(self) -> bool:
        """Returns whether the capture is within its limits."""
        due = monotonic() >= self._flushed_at + _FLUSH_S
        if due and self.samples is not None and identity.worker_id() is not None:
            self._flushed_at = monotonic()
            self._flush()
        return monotonic() < self._deadline and self.log.lines_written < MAX_LINES

    def open_scope(self, name: str, kind: str, metadata: dict[str, Any] | None) -> object | None:
        if identity.worker_id() is None:
            return None
        return self._spans.open_scope(name, kind, metadata)

    def close_span(self, span: object) -> None:
        self._spans.close_span(span)

    def _flush(self) -> None:
        if identity.worker_id() is None:
            self.log.discard()
            return
        if not self._described:
            self._described = True
            self.log.describe_process(os.getpid())
        self._spans.log_collections()
        self.log.flush()


def _sampled_thread() -> tuple[int, int]:
    return (0, 0) if identity.worker_id() is None else (threads.main_ident(), os.getpid())
