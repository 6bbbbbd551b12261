"""The samples that are always taken, and how often."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import monotonic_ns

from profd.agent._process import threads
from profd.agent._recorders.sampling.sampler import Round, Sampler, Thread
from profd.agent._steps.history import History

_USUAL_NS, _SHORTEST_NS, _LONGEST_NS = 40_000_000, 10_000_000, 200_000_000
_STARTING_NS = 100_000_000
_BUDGET = 0.004
"""The share of the job's time that samples may take, by the sampler's own CPU clock."""
_FIRST_SAMPLES = 200
"""So many come quickly, so that a job which has only just begun can be explained too."""
_AWAITING_NS, _AWAITING_SAMPLES = 30_000_000, 2000
"""Under `profctl profile`, before the first step. All of them may be over in 0.1 s."""
_SAMPLES_IN_SLOW_STEP = 40
_PACE_EVERY_NS = 1_000_000_000


class BackgroundSamples:
    def __init__(self, history: History, sampler: Sampler) -> None:
        self.listeners: Sequence[Callable[[Round], None]] = ()
        self.needed_ns = 0
        """A watch needs samples at least this often, whatever they cost."""
        self.is_profiled = False
        """Whether the first samples are worth more than the budget, as the job may be short."""
        self._history = history
        self._sampler = sampler
        self._thread: Thread = (0, 0)
        self._taken = self._taken_in_steps = 0
        self._typical_ns, self._typical_read_at = 0.0, 0

    def interval_ns(self) -> int:
        if not self.listeners:
            return 0
        now, (step, began) = monotonic_ns(), self._history.running()
        if now - self._typical_read_at >= _PACE_EVERY_NS or (step and not self._typical_ns):
            self._typical_ns, self._typical_read_at = 1e9 * (self._history.typical_s() or 0), now
        affordable = max(self._sampler.cost_ns / _BUDGET, _USUAL_NS)
        if not step:
            interval = max(affordable, _STARTING_NS)
        elif now - began > 1.5 * self._typical_ns + _SHORTEST_NS:
            # More samples come from a slow step, where they cost the least and tell the most.
            interval = min((now - began) / _SAMPLES_IN_SLOW_STEP, max(affordable, _STARTING_NS))
        else:
            interval = affordable if self._taken_in_steps >= _FIRST_SAMPLES else affordable / 4
        if self.is_profiled and step and self._taken_in_steps < _FIRST_SAMPLES:
            interval = min(interval, max(self._typical_ns, now - began) / _SAMPLES_IN_SLOW_STEP)
        elif self.is_profiled and not step and self._taken < _AWAITING_SAMPLES:
            interval = _AWAITING_NS
        return int(min(max(interval, _SHORTEST_NS), self.needed_ns or _LONGEST_NS, _LONGEST_NS))

    def thread(self) -> Thread:
        ident = self._history.thread or threads.main_ident()
        if ident != self._thread[0] or not self._thread[1]:  # it has none until `threading` loads
            self._thread = ident, threads.listed().get(ident, (0, ""))[0]
        return self._thread

    def take(self, found: Round) -> None:
        self._taken += 1
        self._taken_in_steps += bool(self._history.count)
        for listener in self.listeners:
            listener(found)
