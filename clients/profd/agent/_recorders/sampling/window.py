"""A capture's samples, which go into its span log."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from profd.agent._process import stacks
from profd.agent._recorders.sampling.sampler import Round, Thread
from profd.agent._spans.span_log import SpanLog

_MAX_REPEATS = 2000


class WindowSamples:
    def __init__(
        self,
        log: SpanLog,
        interval_s: float,
        thread: Callable[[], Thread],
        other_threads: bool = True,
    ) -> None:
        self._log = log
        self._interval = int(interval_s * 1e9)
        self._thread = thread
        self._with_others = other_threads

    def interval_ns(self) -> int:
        return self._interval

    def thread(self) -> Thread:
        return self._thread()

    def take(self, found: Round) -> None:
        if found.is_extra:  # a capture keeps the link thread busy, so the delay may be our own
            return
        for sample in found.samples if self._with_others else found.samples[:1]:
            stack = self._log.stack(sample.stack, partial(stacks.generators, sample.ident))
            for time in found.times(self._interval, _MAX_REPEATS):
                self._log.sample(time, sample.tid, stack, sample.state)
