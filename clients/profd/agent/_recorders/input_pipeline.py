"""Spans of the input pipeline, timed in Python: fetches, samples, collation and DataPipes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from time import time_ns
from types import SimpleNamespace
from typing import Any

from torch.utils.data import IterDataPipe
from torch.utils.data._utils import fetch
from torch.utils.data.datapipes import _hook_iterator

from profd.agent._process import guard
from profd.agent._process.patches import Patches
from profd.agent._process.pytorch.probes import Probe, Timer
from profd.agent._process.threads import get_ident
from profd.agent._spans import span_log

_PROBES = 3
_YIELDED = "_number_of_samples_yielded"
UNRECORDED = (
    "Some spans of the input pipeline are missing: the source of torch's DataLoader is missing, "
    "or has changed since the job imported it."
)

_after_fetch: Callable[[], None] | None = None
"""None while no capture has the pipeline hooked."""
_pipe_starts: dict[tuple[int, int], int] = {}


def install(patches: Patches, after_fetch: Callable[[], None]) -> bool:
    """Record the pipeline into the active span log; `after_fetch` runs after each batch.

    Returns whether all of it can be recorded.
    """
    patches.on_undo(partial(_switch, None))
    _switch(after_fetch)
    _time_datapipes(patches)
    return all(probe.works for probe in _probes())


def _switch(after_fetch: Callable[[], None] | None) -> None:
    global _after_fetch
    _after_fetch = after_fetch
    _pipe_starts.clear()
    for probe in _probes():
        probe.switch(lambda: _after_fetch is not None)


def prepare(rest: Callable[[], None]) -> None:
    """Compiling each probe holds the GIL for milliseconds, so the job may run between them."""
    for number in range(_probe.cache_info().currsize, _PROBES):
        _probe(number)
        rest()


def _probes() -> list[Probe]:
    return list(map(_probe, range(_PROBES)))


@cache
def _probe(number: int) -> Probe:
    timers: dict[str, Timer] = {
        "self.dataset[": _log_sample,
        "self.dataset.__getitems__(": lambda fetcher, start: _log_sample(fetcher, start, "samples"),
        "next(self.dataset_iter)": _log_streamed_sample,
        "self.collate_fn(": _log_collate,
    }
    fetchers = (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher)
    if number < len(fetchers):
        return Probe(fetchers[number].fetch, _before_fetch, timers=timers)
    return Probe(_hook_iterator._check_iterator_valid, _begin_item)


def _before_fetch(fetcher: Any) -> Callable[[bool], None] | None:
    return None if span_log.active is None else partial(_end_fetch, time_ns())


def _end_fetch(start: int, succeeded: bool) -> None:
    if succeeded:
        span_log.input_span("DataLoader.fetch", start)
        if (after_fetch := _after_fetch) is not None:
            after_fetch()


def _log_sample(fetcher: Any, start: int, label: str = "sample") -> None:
    span_log.input_span(f"{label}#{type(fetcher.dataset).__name__}", start)


def _log_streamed_sample(fetcher: Any, start: int) -> None:
    if not isinstance(fetcher.dataset, IterDataPipe):  # those have spans of their own
        _log_sample(fetcher, start)


def _log_collate(fetcher: Any, start: int) -> None:
    function = getattr(fetcher.collate_fn, "func", fetcher.collate_fn)  # functools.partial
    span_log.input_span(f"collate#{getattr(function, '__name__', type(function).__name__)}", start)


def _begin_item(pipe: Any) -> None:
    _pipe_starts[get_ident(), id(pipe)] = time_ns()


def _time_datapipes(patches: Patches) -> None:
    """One span for each item that a pipe yields.

    torch's own spans will not do: an iterator that predates the capture has none, others have two,
    and their names hold the pipe's arguments. But torch starts every fetch by checking the iterator
    or asking whether a profiler is on, and ends it by counting the item.
    """

    @guard.shield
    def begin_in_caller() -> None:
        caller = sys._getframe(3)
        if caller.f_code.co_name in ("wrap_next", "wrap_generator"):
            _begin_item(caller.f_locals.get("datapipe"))  # safe: its closure never changes

    @guard.shield
    def end(pipe: Any) -> None:
        start = _pipe_starts.pop((get_ident(), id(pipe)), None)
        if start is not None:
            kind = type(pipe).__name__
            span_log.input_span(f"DataPipe#{kind.replace('IterDataPipe', '') or kind}", start)

    @guard.uncompiled
    def profiler_enabled() -> bool:
        begin_in_caller()
        return False

    class Counter:
        @guard.uncompiled
        def __get__(self, pipe: Any, owner: type | None = None) -> int:
            return 0 if pipe is None else vars(pipe).get(_YIELDED, 0)

        @guard.uncompiled
        def __set__(self, pipe: Any, count: int) -> None:
            vars(pipe)[_YIELDED] = count
            if count:
                end(pipe)

    quiet = SimpleNamespace(record_function=lambda name: nullcontext())
    autograd = SimpleNamespace(_profiler_enabled=profiler_enabled, profiler=quiet)
    patches.replace(_hook_iterator, "torch", SimpleNamespace(autograd=autograd))
    patches.replace(IterDataPipe, _YIELDED, Counter())
