"""Watches the process for a few seconds, on a thread of its own, and reports on its memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from time import monotonic
from types import CodeType
from typing import Any

from profd.agent._memory import sizes, skipping
from profd.agent._memory.breakdown import Breakdown
from profd.agent._memory.census import Census
from profd.agent._process import guard, identity, limits, stacks, threads
from profd.agent._process.errand import Errand
from profd.agent._process.latch import Latch
from profd.agent._process.pytorch import allocator, snapshots
from profd.agent._shared.protocol import MAX_EXTRA_S
from profd.agent._steps import gauges
from profd.agent._steps.history import History

_STEPS = 6
_SAMPLE_S = 0.02
_SETTLE_S = 0.2
_LASTING_SHARE = 0.9
_MAX_THREADS = 32
# A thread that never rests would keep the GIL for 5 ms at each of the job's operators.
_WORK_S, _REST_S = 0.001, 0.001
_MIN_HEADROOM = 32 << 20
_MIN_GAIN = 1 << 20
_NO_ROOM = "it is too close to its memory limit for its objects to be looked at"


class _Ended(BaseException):
    """It is no `Exception`, which would skip only one object."""


class Inspector(Errand):
    def __init__(self, history: History) -> None:
        super().__init__("memory")
        self._history = history
        self._exiting = Latch()

    def request(self, request_id: object, seconds: float, snapshot: bool, names: list[str]) -> None:
        if self._join(request_id):
            self._result = {"problem": _NO_ROOM}
            if (limits.headroom(new_threads=1) or 0) >= _MIN_HEADROOM:
                inspection = _Inspection(self._history, seconds, snapshot, self._exiting)
                self._start(partial(inspection.run, names))

    def on_exit(self) -> bool:
        self._exiting.set()  # Python would end the thread anywhere, also inside torch
        return super().on_exit()

    def _answer(self) -> dict[str, Any]:
        return {**self._result, **self._history.memory.levels()}


class _Inspection:
    def __init__(self, history: History, seconds: float, snapshot: bool, exiting: Latch) -> None:
        self._exiting = exiting
        self._history = history
        self._seconds = seconds
        self._wants_snapshot = snapshot and allocator.ALLOCATOR.is_in_use()
        self._rested = monotonic()
        self._samples = 0
        self._on_stack = Counter[tuple[int, int]]()
        """By thread, and by the code's id: hashing code would hash its constants."""
        self._codes: dict[int, CodeType] = {}
        self._peak = self._swing = 0

    def run(self, names: list[str]) -> dict[str, Any]:
        try:
            return self._report(names)
        except (Exception, _Ended) as error:  # it must not switch the agent off
            return {"problem": f"its objects could not be read ({type(error).__name__})"}
        finally:
            self._history.on_step_end = None

    def _report(self, names: list[str]) -> dict[str, Any]:
        history, breakdown = self._history, Breakdown()
        census = Census(history, self._pace)
        skipping.skipped.clear()
        # An optimizer that cannot be read leaves only its figures unknown.
        history.on_step_end = guard.shield(lambda: guard.attempt(breakdown.on_step))
        half_s = max(self._seconds, min(_STEPS * (history.typical_s() or 0), MAX_EXTRA_S)) / 2
        report: dict[str, Any] = {}
        with sizes.plain_torch(), self._snapshot_into(report):
            self._watch(_SETTLE_S)
            began, step, floors = monotonic(), history.count, []
            for number in range(3):
                census.look(self._lasting(), is_last=number == 2)
                if number < 2:
                    floors.append(self._watch(half_s))
            gain = (gauges.anonymous_bytes() or 0) - floors[0]
            report.update(seconds=monotonic() - began, steps=history.count - step)
            # Listing objects writes to each, which in a worker would copy all of their pages.
            is_unexplained = gain >= max(
                _MIN_GAIN, 2 * census.measured_bytes_per_s * report["seconds"]
            )
            with_garbage = is_unexplained and identity.worker_id() is None
            report["holders"] = list(census.holders(self._codes.values(), with_garbage, names))
        report.update(breakdown.fields(census.parameters), skipped=sorted(skipping.skipped))
        return {**report, "step_peak_bytes": self._swing, "is_partial": not census.is_whole}

    def _watch(self, seconds: float) -> int:
        """Sample the stacks and the size. Returns the least size."""
        end, found = monotonic() + seconds, []
        while monotonic() < end:
            self._samples += 1
            for ident in threads.idents()[-_MAX_THREADS:]:
                self._codes.update(codes := {id(code): code for code in stacks.codes_of(ident)})
                self._on_stack.update((ident, key) for key in codes)
            found.append(gauges.anonymous_bytes() or 0)
            self._peak = max(self._peak, found[-1])
            self._swing = max(self._swing, self._peak - found[-1])  # growth alone never falls
            self._rest(_SAMPLE_S)
        return min(found, default=0)

    def _lasting(self) -> list[tuple[int, CodeType]]:
        """The functions that outlive a step. The variables of others are not touched."""
        found = (at for at, n in self._on_stack.items() if n >= _LASTING_SHARE * self._samples)
        return [(ident, self._codes[key]) for ident, key in found]

    def _pace(self) -> None:
        if monotonic() - self._rested > _WORK_S:
            self._rest(_REST_S)

    def _rest(self, seconds: float) -> None:
        threads.sleep(seconds)
        self._rested = monotonic()
        if self._exiting.is_set or guard.failure:
            raise _Ended

    @contextmanager
    def _snapshot_into(self, report: dict[str, Any]) -> Iterator[None]:
        """A job that keeps no history gets one for these seconds, to give new blocks a line."""
        device = allocator.ALLOCATOR
        if is_ours := self._wants_snapshot and not device.has_history():
            device.record_stacks(True)
        try:
            yield
            if self._wants_snapshot:
                report["snapshot"] = snapshots.condense(device.snapshot())
        finally:
            if is_ours:
                device.record_stacks(False)
