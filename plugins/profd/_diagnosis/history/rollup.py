"""Rolls the pages of a run log up into buckets of about two seconds."""

from __future__ import annotations

from collections import defaultdict, deque
from functools import lru_cache
from heapq import merge
from operator import attrgetter

from profd._diagnosis import libraries, places
from profd._diagnosis.frames import Frame, line_label
from profd._diagnosis.goodput.account import Page
from profd._diagnosis.history.buckets import line_times
from profd._diagnosis.states import BLOCKED, State, phase_of, sampled_state
from profd.agent._shared.samples import Edge, Seen, Stack, long_step_ns
from profd.model import Bucket

_WIDTH_NS = 1_500_000_000
"""The agent notes an edge every two seconds, and when it is asked."""
_MAX_UNTAKEN = 5000
_MAX_PLACES = 2000
_OF_PHASE = {"input_ms": State.INPUT, "communication_ms": State.RANK}


class Rollup:
    """One thread adds pages, and another may `take` the buckets."""

    def __init__(self) -> None:
        self._closed: deque[Bucket] = deque(maxlen=_MAX_UNTAKEN)
        self._began = 0.0
        self._edges: list[Edge] = []
        """The first and the latest of the open bucket."""
        self._long: list[int] = []
        self._times: dict[tuple[str, str], float] = defaultdict(float)
        self._samples = 0
        self._pending: dict[tuple[str, str], float] = defaultdict(float)
        self._pending_samples = 0
        """Those since the latest edge."""

    def add(self, page: Page, began: float, has_ranks: bool) -> None:
        """`began` is the Unix time at which the page's times begin."""
        self._began = began
        entries: tuple[list[Seen | Edge], ...] = [*page.samples], [*page.edges]
        for entry in merge(*entries, key=attrgetter("time")):
            if isinstance(entry, Edge):
                self._add_edge(entry)
            elif self._edges and entry.stack and entry.ns:
                key = _place(entry.stack, entry.state, has_ranks)
                key = ("", State.BUSY.value) if entry.hidden else key
                if key in self._pending or len(self._pending) < _MAX_PLACES:
                    self._pending[key] += entry.ns
                    self._pending_samples += 1

    def finish(self) -> None:
        """The process has ended. Its unfinished step is left out."""
        if len(self._edges) > 1:
            self._close()

    def take(self) -> list[Bucket]:
        return [self._closed.popleft() for _ in range(len(self._closed))]

    def _add_edge(self, edge: Edge) -> None:
        if not self._edges:
            self._edges = [edge]
        last = self._edges[-1]
        if edge.step <= last.step or edge.time <= last.time:
            return
        length = edge.time - last.time
        if edge.step == last.step + 1 and length > long_step_ns(edge.typical):
            self._long.append(length)
        for key, ns in self._pending.items():
            self._times[key] += ns
        self._samples += self._pending_samples
        self._pending, self._pending_samples = defaultdict(float), 0
        self._edges[1:] = [edge]
        if edge.time - self._edges[0].time >= _WIDTH_NS:
            self._close()

    def _close(self) -> None:
        first, last = self._edges
        seconds = (last.time - first.time) / 1e9
        wait = min(max(last.total_wait - first.total_wait, 0) / 1e9, seconds)
        unsampled = {("", State.INPUT.value): wait, ("", State.RUNNING.value): seconds - wait}
        times = self._times or unsampled
        self._closed.append(
            Bucket(
                start=self._began + first.time / 1e9,
                seconds=seconds,
                step=first.step,
                steps=last.step - first.step,
                typical_ms=last.typical / 1e6,
                long_steps=len(self._long),
                longest_ms=max(self._long, default=0) / 1e6,
                input_s=wait,
                samples=self._samples,
                lines=line_times(times, seconds / sum(times.values())),
            )
        )
        self._edges, self._long, self._times, self._samples = [last], [], defaultdict(float), 0


@lru_cache(maxsize=4096)
def _place(sampled: Stack, doing: str, has_ranks: bool) -> tuple[str, str]:
    stack = tuple(map(Frame._make, sampled))
    phase = phase_of(stack)
    state = sampled_state(_OF_PHASE.get(phase, State.RUNNING), stack, doing)
    if state is State.RUNNING and doing == "python":
        state = State.PYTHON
    # DDP waits for its collectives in C++.
    in_ddp = phase == "backward_ms" or libraries.shows(stack[-3:], libraries.DDP)
    if has_ranks and in_ddp and state in BLOCKED and not places.is_own(stack[-1]):
        state = State.RANK
    line = places.Places().line(stack)
    return line_label(line) if line else "", state.value
