"""Which steps a capture records: a state machine with no torch, clock or I/O in it.

    WAITING ─▶ WARMUP ─▶ RECORDING ─▶ DRAINING ─▶ DONE
       ▲──────────────────────┘ once for each repeat

A phase lasts for whole steps, and one that needs no steps is skipped. DRAINING is one step with
the recorder paused, so that the scopes that it has opened can close. A window that is ended
before it has left WAITING goes straight to DONE.
"""

from enum import Enum
from typing import NamedTuple


class Phase(Enum):
    WAITING = "waiting"
    WARMUP = "warmup"
    RECORDING = "recording"
    DRAINING = "draining"
    DONE = "done"


class Plan(NamedTuple):
    """A cycle records `active` steps, or for `duration_ns`; with neither, until it is ended."""

    active: int | None = None
    duration_ns: int | None = None
    wait: int = 0
    warmup: int = 0
    repeat: int = 1
    start_step: int | None = None


class Step(NamedTuple):
    number: int
    start: int
    end: int
    tid: int = 0
    """The thread that ended it."""


class Window:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.phase = Phase.WAITING
        self.steps: list[Step] = []
        self.fulfilled = False
        """Every step that the plan asks for is recorded."""
        self.was_cut = False
        self._begun = False
        self._ending = False
        self._cycles = 0
        self._cycle_steps = 0  # steps of this cycle that have begun
        self._cycle_start = 0
        self._current = (0, 0)  # the running step's number and start

    def end(self) -> None:
        """Record no step after the one that is running."""
        self._ending = True

    def cut(self, now: int) -> None:
        """Record the running step as it stands now, although it has not ended."""
        self.steps.append(Step(*self._current, now))
        self.was_cut = True

    def truncate(self, time: int) -> None:
        """Keep only what was recorded by this time: whole steps, or else a part of the first."""
        whole = [step for step in self.steps if step.end <= time]
        if len(whole) < len(self.steps):
            first, self.fulfilled, self.was_cut = self.steps[0], False, not whole
            self.steps = whole or [first._replace(end=time)] * (first.start < time)

    def boundary(self, step: int, now: int, tid: int = 0) -> Phase:
        """Step number `step` begins now. Returns the phase that it runs in."""
        if self.phase is Phase.RECORDING:
            self.steps.append(Step(*self._current, now, tid))
            if self._cycle_is_over(now):
                self._cycles += 1
                self._cycle_steps = 0
                self.fulfilled = self._cycles == self.plan.repeat
        self._current = (step, now)
        self.phase = self._next_phase(step, now)
        self._begun = self._begun or self.phase in (Phase.WARMUP, Phase.RECORDING)
        return self.phase

    def _cycle_is_over(self, now: int) -> bool:
        plan = self.plan
        if plan.active is not None:
            return self._cycle_steps == plan.wait + plan.warmup + plan.active
        return plan.duration_ns is not None and now - self._cycle_start >= plan.duration_ns

    def _next_phase(self, step: int, now: int) -> Phase:
        plan = self.plan
        if self.phase in (Phase.DRAINING, Phase.DONE):
            return Phase.DONE
        if self.fulfilled or self._ending:
            return Phase.DRAINING if self._begun else Phase.DONE
        lead = plan.wait + plan.warmup
        if not self._cycle_steps and plan.start_step is not None and step < plan.start_step - lead:
            return Phase.WAITING
        self._cycle_steps += 1
        if self._cycle_steps <= lead:
            return Phase.WAITING if self._cycle_steps <= plan.wait else Phase.WARMUP
        if self._cycle_steps == lead + 1:
            self._cycle_start = now
        return Phase.RECORDING
