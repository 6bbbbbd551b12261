"""Keeps the ring running within its budget: it rations operators and scopes."""

from __future__ import annotations

import os
from time import monotonic_ns, thread_time_ns, time_ns

from profd.agent._recorders.facts.running import RunningFacts
from profd.agent._recorders.kineto import gpu
from profd.agent._recorders.ring import layout
from profd.agent._recorders.ring.journal import Journal
from profd.agent._recorders.ring.layout import OPERATORS, WORD
from profd.agent._recorders.ring.mapping import Mapping
from profd.agent._recorders.ring.memory import SharedMemory
from profd.agent._recorders.ring.native import Native
from profd.agent._recorders.ring.share import SAMPLES, Share
from profd.agent._recorders.sampling.sampler import Round
from profd.agent._shared.stall import stall_threshold_s
from profd.agent._spans import scopes
from profd.agent._steps.history import History

_TICK_NS = 100_000_000
_BUSY_TICK_NS = 200_000_000
"""For a job whose operators are rationed: it feels each loss of the GIL the most."""
_PACE_EVERY_NS = 1_000_000_000
_SCOPE_NS, _LABEL_NS = 600, 4000
"""What a scope costs, and what one with metadata costs more."""
_MAX_SCOPE_LOAD = 0.02
_SCOPES_RETRY_NS = 30_000_000_000
_BURST = 0.01
_ALL_STEPS = 1 << 32


class AlwaysOn:
    """A running ring. The link thread ticks it, and any thread may `hold` or `stop` it."""

    def __init__(self, native: Native, mapping: Mapping, history: History, always: bool) -> None:
        self.native = native
        self.mapping = mapping
        self.memory = SharedMemory(mapping.read)
        self._history = history
        self._always = always
        self._journal = Journal(mapping.write)
        self.facts = RunningFacts(history, self._journal)
        self._step_share, self._time_share = Share(), Share()
        self._share: Share | None = self._time_share
        """The one that has been in force since the last tick; None if a capture was."""
        self._capturing = self._held = self._stopped = False
        self._time_credit = 0.0
        self._counts = (1, 0, monotonic_ns())
        """At the last tick: the operators' next chunk, the time that they were on, and the time."""
        self._typical_ns, self._typical_read_at = 0.0, 0
        self._noted: object = None
        self._spent, self._link_clock = SAMPLES, (0, monotonic_ns())
        """The link thread's share of the time, and its CPU clock and the time when last read."""
        self.scopes_off_until = 0
        self._scope_cost = (self._scope_cost_ns(), monotonic_ns())
        mapping.write(layout.MAGIC_AT, layout.MAGIC)
        mapping.write(layout.PID_AT, WORD.pack(os.getpid()))
        self.clock_offset()
        native.start(mapping.address)
        self._record_scopes(True)
        self._journal.collections.start()

    @property
    def operator_share(self) -> float:
        """The share of its steps, or else of its time, for which operators are recorded now."""
        return (self._step_share if self._history.count else self._time_share).value

    def stop(self) -> None:
        self._stopped = True
        scopes.record_always(None)
        self.facts.stop()
        self._journal.collections.stop()
        self.native.stop()

    def hold(self, operators: bool | None) -> None:
        """Keep operators on or off for a capture. None leaves them to the share."""
        self._capturing, self._held, self._share = True, operators is not None, None
        self.native.hold(-1 if operators is None else operators)

    def release(self) -> None:
        """The capture is over."""
        self.hold(None)
        self._capturing = False

    def clock_offset(self) -> int:
        """Unix time minus monotonic time. It changes only when the clock is set."""
        _, offset = min(_read_clocks() for _ in range(3))
        self.mapping.write(layout.CLOCK_OFFSET_AT, WORD.pack(max(offset, 0)))
        return offset

    def take(self, found: Round) -> None:
        self._journal.note_samples(found, gpu.runtime_in_use())
        self._journal.note_collections()

    def note_idle_device(
        self, since: int, until: int, idle: list[tuple[int, int]], own_work: list[tuple[int, int]]
    ) -> None:
        """Between these two monotonic times, the device was busy in all but these spans."""
        edges = [*(time for span in idle for time in span), until]
        offset = self.memory.word(layout.CLOCK_OFFSET_AT)
        edges_us = [(time - since) // 1000 for time in edges]
        self._journal.note_idle_device(since=since + offset, edges_us=edges_us, own_work=own_work)

    def tick(self) -> float:
        """Runs on the link thread. Returns the seconds until it is next due."""
        now, (step, began) = monotonic_ns(), self._history.running()
        stalled = not step or now - began > 1e9 * stall_threshold_s(self._typical_ns / 1e9)
        tick = _BUSY_TICK_NS if self._step_share.value < 1 and not stalled else _TICK_NS
        if now - self._counts[-1] >= tick / 2:
            self._keep_budget(now, stalled)
        if (readings := self._history.readings) is not self._noted and len(readings) > 1:
            self._journal.note_gauges(readings)  # for a post-mortem, which has the size anyway
            self._noted = readings
        return tick / 1e9

    def _keep_budget(self, now: int, stalled: bool) -> None:
        before = self._counts
        self._counts = (self.memory.next_chunk(OPERATORS), self.native.time_on(), now)
        operators, time_on = self._counts[0] - before[0], self._counts[1] - before[1]
        if self._history.count and not self._capturing:  # it would count as the capture's growth
            self.mapping.populate()
        if now - self._typical_read_at >= _PACE_EVERY_NS or not self._typical_ns:
            self._typical_ns, self._typical_read_at = 1e9 * (self._history.typical_s() or 0), now
            self.clock_offset()
            self._measure_link_thread(now)
        if self._always:
            return
        if now - self._scope_cost[1] >= _PACE_EVERY_NS:
            self._limit_scopes(now)
        if self._share is not None:
            period = self._typical_ns if self._share is self._step_share else 0
            self._share.observe(operators * layout.RECORDS, time_on, period, self._spent)
            self.native.set_share(int(self._step_share.value * _ALL_STEPS))
        if stalled:  # with no steps to choose among, ticks stand in for them
            if fresh := self._share is not self._time_share:  # each stall has its own load
                self._time_share = Share()
            self._time_credit = 1 if fresh else self._time_credit % 1 + self._time_share.value
            self.native.switch(self._time_credit >= 1)
        self._share = None if self._held else self._time_share if stalled else self._step_share

    def _measure_link_thread(self, now: int) -> None:
        """A capture, or any other burst of work, must not cost the next steps their operators."""
        (before, then), self._link_clock = self._link_clock, (used := thread_time_ns(), now)
        if now - then >= _PACE_EVERY_NS and (share := (used - before) / (now - then)) < _BURST:
            self._spent += (share - self._spent) / 4

    def _limit_scopes(self, now: int) -> None:
        """`agent.scope` is nearly free while idle, so a job may use it in its hottest loop."""
        before, then = self._scope_cost
        self._scope_cost = (cost := self._scope_cost_ns()), now
        if self.scopes_off_until:
            if now >= self.scopes_off_until:
                self.scopes_off_until = 0
                self._record_scopes(True)
        elif cost - before > _MAX_SCOPE_LOAD * (now - then):
            self.scopes_off_until = now + _SCOPES_RETRY_NS
            self._record_scopes(False)

    def _scope_cost_ns(self) -> int:
        return int(self.native.scopes_begun()) * _SCOPE_NS + scopes.labels_made * _LABEL_NS

    def _record_scopes(self, on: bool) -> None:
        writers = (self.native.begin, self.native.end)
        scopes.record_always(writers if on and not self._stopped else None)
        self.mapping.write(
            layout.SCOPES_SINCE_AT, WORD.pack(monotonic_ns() if on else layout.NEVER)
        )


def _read_clocks() -> tuple[int, int]:
    """How long the reading took, and the offset that it gave."""
    before, unix, after = monotonic_ns(), time_ns(), monotonic_ns()
    return after - before, unix - (before + after) // 2
