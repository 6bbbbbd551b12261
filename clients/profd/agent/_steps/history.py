"""The job's recent steps. It is always on, so the training thread's part must stay tiny."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice, pairwise
from time import monotonic_ns
from typing import Any, NamedTuple

from profd.agent._process import gc_timing, stacks
from profd.agent._process.guard import uncompiled
from profd.agent._process.pytorch import allocator
from profd.agent._process.threads import get_ident
from profd.agent._shared.protocol import MAX_VALUES
from profd.agent._steps import gauges, input_wait
from profd.agent._steps.cpu_curve import CpuCurve
from profd.agent._steps.device_pace import DevicePace, gauges_of
from profd.agent._steps.memory_curve import MemoryCurve

KEPT_STEPS = 2000
_TYPICAL_STEPS = 31
_NEW_PACE_STEPS = 5
_RECENT_STEPS = 100
_GAUGES_EVERY_NS = 900_000_000

_Mark = tuple[int, int, int, int, dict[str, float]]
"""At a step's start: its number, the time, the totals of data wait and GC, and the gauges."""


class Step(NamedTuple):
    """Times are in nanoseconds, and `end` is on the monotonic clock."""

    number: int
    end: int
    duration: int
    data_wait: int
    gc: int
    gauges: dict[str, float]


class History:
    def __init__(self) -> None:
        self.count = 0
        self.source = ""
        """What ends the steps, such as "optimizer" or "manual"."""
        self.thread = 0
        """The ident of the thread that took the last step."""
        self.on_step: Callable[[int], object] | None = None
        """Is told each new step's number, on the training thread. It must not raise."""
        self.on_step_end: Callable[[], object] | None = None
        """Like `on_step`, while the job's memory is being looked at."""
        self.on_device_step: Callable[[int], object] | None = None
        """Like `on_step`, once the job uses a device."""
        self.memory = MemoryCurve()
        self.cpu = CpuCurve()
        self.device = DevicePace(KEPT_STEPS)
        # The training thread only notes running totals. Readers take the differences.
        self._marks: deque[_Mark] = deque(maxlen=KEPT_STEPS + 1)
        self._gauges: dict[str, float] = {}  # replaced and never changed, since marks share it
        self._gauges_read_at, self._gauges_are_of_steps = 0, False
        self._device_is_due = False

    @uncompiled
    def advance(self) -> None:
        """End the running step, and begin the next."""
        self.count = count = self.count + 1
        self.thread = input_wait.thread = get_ident()
        mark = (count, monotonic_ns(), input_wait.total_ns, gc_timing.total_ns[0], self._gauges)
        self._marks.append(mark)
        if (on_step := self.on_step) is not None:
            on_step(count)
        if (on_device_step := self.on_device_step) is not None:
            on_device_step(count)
        if (on_step_end := self.on_step_end) is not None:
            on_step_end()
        if self._device_is_due:
            self._device_is_due = False
            allocator.read()
        if input_wait.open_waits:
            input_wait.open_waits.clear()
        if stacks.current_greenlet:
            stacks.note_greenlet(self.thread)

    def forget(self) -> None:
        """After the job has been held, which must not pass for a slow step."""
        self._marks.clear()

    def steps(self, last: int = KEPT_STEPS, first_step: int = 0) -> list[Step]:
        """The `last` steps, oldest first. Step 0 is never among them, as its start is unknown."""
        while True:
            with suppress(RuntimeError):  # a step ended during the copy
                marks = list(islice(reversed(self._marks), last + 1))
                break
        return [
            Step(a[0], b[1], b[1] - a[1], b[2] - a[2], b[3] - a[3], b[4])
            for a, b in pairwise(reversed(marks))
            if a[0] >= first_step
        ]

    def at_device_pace(self, step: Step) -> Step:
        """The step with the length that it had on the device, if that is known."""
        if (known := self.device.of_step.get(step.number)) is None:
            return step
        share = step.duration / max(known.on_host, 1) if len(known.steps) > 1 else 1
        return step._replace(duration=int(known.on_device * share))

    def marks(self, after_step: int, at_least: int) -> list[_Mark]:
        """The marks of the steps after this one, oldest first. It is far cheaper than `steps`."""
        while True:
            with suppress(RuntimeError):  # a step ended during the copy
                newest = reversed(self._marks)
                return list(islice(newest, max(self.count - after_step + 1, at_least)))[::-1]

    def running(self) -> tuple[int, int]:
        """The number of the step that is running, and when it began. Both are zero in step 0."""
        return self._marks[-1][:2] if self._marks else (0, 0)

    def typical_s(self) -> float | None:
        """The median duration of recent steps."""
        return _median_s(self.steps(_TYPICAL_STEPS))

    def pace_s(self, first_uncaptured_step: int) -> float | None:
        """Like `typical_s`, but quick to follow a job that has just become slower or faster.

        The pace has changed if the last few steps all lie on one side of the median. Steps before
        `first_uncaptured_step` do not count for that, since a capture may have slowed them.
        """
        steps = self.steps(_TYPICAL_STEPS)
        typical, last = _median_s(steps), steps[-_NEW_PACE_STEPS:]
        if typical is None or last[0].number < first_uncaptured_step:
            return typical
        durations = [step.duration / 1e9 for step in last]
        return typical if min(durations) <= typical <= max(durations) else _median_s(last)

    def since_s(self) -> float | None:
        """The time since the last step ended."""
        began = self.running()[1]
        return (monotonic_ns() - began) / 1e9 if began else None

    def read_gauges(self) -> None:
        """The link thread calls this on every tick. A gauge that fails keeps its last reading."""
        is_due = monotonic_ns() - self._gauges_read_at >= _GAUGES_EVERY_NS
        if is_due or (self.count and not self._gauges_are_of_steps):
            self._gauges_read_at, self._gauges_are_of_steps = monotonic_ns(), bool(self.count)
            self._gauges = {**self._gauges, **gauges.read_all(), **self.device.gauges()}
            self.memory.add(self.count, self._gauges)
            with suppress(Exception):  # torch may be half imported
                self._device_is_due = allocator.ALLOCATOR.is_in_use()

    @property
    def readings(self) -> dict[str, float]:
        return self._gauges

    def status(self) -> dict[str, Any]:
        """The fields of a `Process` message that describe its steps."""
        status = {"step": self.count, "step_source": self.source, "since_step_s": self.since_s()}
        if steps := self.steps(_RECENT_STEPS):
            total = sum(step.duration for step in steps) or 1
            status.update(
                step_ms=(_median_s(steps[-_TYPICAL_STEPS:]) or 0) * 1e3,
                longest_step_ms=max(step.duration for step in steps) / 1e6,
                data_wait_share=min(sum(step.data_wait for step in steps) / total, 1),
                gc_share=min(sum(step.gc for step in steps) / total, 1),
                gauges=[{"name": name, "value": value} for name, value in self._gauges.items()],
            )
        return status

    def columns(self, first_step: int) -> dict[str, Any]:
        """A `StepColumns` message: one page from a cursor on."""
        steps = self.steps(first_step=first_step)
        size = MAX_VALUES // 2 // (4 + len(self._gauges))
        page, later = [self._with_own_gauges(step) for step in steps[:size]], steps[size:]
        return {
            "step": [step.number for step in page],
            "duration_us": [step.duration // 1000 for step in page],
            "data_wait_us": [max(step.data_wait, 0) // 1000 for step in page],
            "gc_us": [step.gc // 1000 for step in page],
            "series": [_series(name, page) for name in (page[-1].gauges if page else ())],
            "next_step": later[0].number if later else None,
        }

    def _with_own_gauges(self, step: Step) -> Step:
        """The device's are known for each step, and not only for each second."""
        own = gauges_of([known] if (known := self.device.of_step.get(step.number)) else [])
        return step._replace(gauges={n: own.get(n, value) for n, value in step.gauges.items()})


def _series(name: str, steps: list[Step]) -> dict[str, Any]:
    """A `Series` message. It has no gaps, because a gauge keeps a value once it has had one."""
    read = [step for step in steps if name in step.gauges]
    return {"name": name, "first_step": read[0].number, "values": [s.gauges[name] for s in read]}


def _median_s(steps: list[Step]) -> float | None:
    return sorted(step.duration for step in steps)[len(steps) // 2] / 1e9 if steps else None
