"""Makes past steps read like a window, from what the flight recorder had around them."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from itertools import pairwise
from statistics import median
from typing import Any

from profd.trace._readers.capture.spans import SampleLine, Spans, StepLine

_ENOUGH_SAMPLES = 200
"""As many as a window of two seconds has."""
_ENOUGH_STEPS = 20
_ALIKE = 1.25
"""Steps whose lengths differ by less than this factor are taken to do the same."""
_SLOW_FACTOR, _SLOW_NS = 3, 100_000_000
"""Two stalls of one length may have different causes, and each has samples enough."""
_SHORTEST_USAGE_NS = 1_000_000_000
"""The kernel counts idle time in hundredths of a second."""
_LEVELS = ("cores", "first_core", "quota")
"""The figures of usage that are no changes."""


def complete(spans: Spans) -> set[int]:
    """Adds to its facts. Returns the threads that have borrowed samples."""
    borrowed = _borrow_samples(spans)
    if spans.facts or spans.usage or borrowed:
        spans.facts["usage"] = _usage(spans)
        spans.facts["history"] = _history(spans)
        last = spans.steps[-1].n
        first = min(spans.steps[0].n, last - _ENOUGH_STEPS)
        known = (pair for line in spans.idle for pair in line.own_work)
        spans.facts["own_work_ns"] = [ns for step, ns in known if first <= step <= last]
        # They were not taken in these steps, so they stay off the trace's timeline.
        stacks, origin = {s.stack: spans.stacks[s.stack] for s in borrowed}, spans.steps[0].start
        rows = [(s.tid, s.time - origin, s.stack, s.state) for s in borrowed]
        spans.facts["borrowed"] = {"stacks": list(stacks.items()), "samples": rows}
    return {sample.tid for sample in borrowed}


def device_idle(spans: Spans, origin: int) -> dict[str, list[int]]:
    """When in the steps the device's state is known, and when it was idle.

    Each list has starts and ends in turn, in microseconds from `origin`.
    """
    known: list[int] = []
    idle: list[int] = []
    for line in spans.idle:
        *edges, end = ((line.since - origin) // 1000 + edge for edge in (0, *line.edges_us))
        if end > 0 and line.since < spans.steps[-1].end and len(edges) % 2:
            known += (edges[0], end + 1)  # both were rounded down
            idle += edges[1:]
    return {"known_us": known, "idle_us": idle} if known else {}


def _borrow_samples(spans: Spans) -> list[SampleLine]:
    """A few short steps hold hardly a sample. The latest steps that were as long lend theirs.

    Each goes to the same point of a step of about that length. So a step that is unlike the
    earlier ones keeps only its own. Steps with operators get half of them or more, however few
    they are, since only those can tie an operator to its line.
    """
    steps = sorted(spans.steps, key=_length)
    recorded, starts = [step for step in steps if step.operators], spans.earlier_starts
    first, last = spans.steps[0].start, spans.steps[-1].end
    moments = {sample.time for sample in spans.samples if first <= sample.time < last}
    usual = median([end - start for start, end in pairwise(starts)] or [0])
    borrowed = []
    named = (sample for sample in spans.samples if sample.stack in spans.stacks)
    for sample in sorted(named, key=lambda sample: -sample.time):
        at = bisect_right(starts, sample.time)
        if not 0 < at < len(starts) or not (length := starts[at] - starts[at - 1]) > 0:
            continue
        if sample.time not in moments and len(moments) >= _ENOUGH_SAMPLES:
            break
        alike = (at % 2 and _as_long(recorded, length)) or _as_long(steps, length)
        if alike and length < max(_SLOW_FACTOR * usual, usual + _SLOW_NS):
            moments.add(sample.time)
            step = alike[at // 2 % len(alike)]
            offset = (sample.time - starts[at - 1]) * _length(step) // length
            borrowed.append(SampleLine(sample.stack, sample.tid, step.start + offset, sample.state))
    return borrowed


def _as_long(steps: list[StepLine], length: int) -> list[StepLine]:
    """They are in order of length."""
    first = bisect_left(steps, length / _ALIKE, key=_length)
    return steps[first : bisect_right(steps, length * _ALIKE, key=_length)]


def _length(step: StepLine) -> int:
    return step.end - step.start


def _usage(spans: Spans) -> dict[str, float]:
    """Added up over the readings that overlap the steps, or else the last before them."""
    end = spans.steps[-1].end
    begun = [u for u in spans.usage if u.time - 1e9 * u.changes.get("seconds", 0) < end]
    start = min(spans.steps[0].start, end - _SHORTEST_USAGE_NS)
    total: Counter[str] = Counter()
    levels = {}
    for line in [line for line in begun if line.time > start] or begun[-1:]:
        total.update(line.changes)
        levels = {name: line.changes[name] for name in _LEVELS if name in line.changes}
    found: dict[str, float] = {**total, **levels}
    if 0 < found.get("cores", 0) < 1 << 20:
        found["cores"] = int(found["cores"])
    return found


def _history(spans: Spans) -> dict[str, Any]:
    """The steps before the first. Their collections are known only if the job could be asked."""
    last = max(spans.steps[0].n - 1, 0)
    durations = [max(end - start, 0) // 1000 for start, end in pairwise(spans.earlier_starts)]
    collections = []
    match spans.facts.get("history"):
        case {"last_step": int(noted), "gc_us": list(times)} if noted >= last and durations:
            collections = times[: max(len(times) - (noted - last), 0)][-len(durations) :]
    return {"last_step": last, "duration_us": durations, "gc_us": collections}
