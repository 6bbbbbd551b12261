"""Checks the job's steps against the daemon's rules, and explains each incident.

It runs on the link thread, and the training thread does nothing for it. While a rule for slow steps
applies, that thread's stack is sampled all the time: when a step turns out to be slow, its cause
may already be over.
"""

from __future__ import annotations

import sys
from time import monotonic_ns
from typing import Any

from profd.agent._process import stacks
from profd.agent._process.pytorch import compiler
from profd.agent._process.stacks import Stack
from profd.agent._recorders.sampling import gil_delay
from profd.agent._steps.history import History, Step
from profd.agent._watch import blame, blocked_loops, framework
from profd.agent._watch.incident_queue import IncidentQueue
from profd.agent._watch.periods import Period, period_ending_with
from profd.agent._watch.recompiles import Recompiles
from profd.agent._watch.sampler import Sampler
from profd.agent._watch.slow_steps import NORMAL_STEPS, Rule, RuleChecker, SlowSteps

# Each sample takes the GIL from the training thread. Twenty a second are lost in its noise.
_SAMPLE_NS = 50_000_000
_OVERDUE_SAMPLE_NS = 10_000_000
_SLOWEST_SAMPLE_NS = 500_000_000
_SAMPLES_PER_STEP = 40
_WAIT_FOR_BASELINE_NS = 10_000_000_000
_HANG_FACTOR_WHILE_COMPILING = 10
_PERIOD_STEPS = 500
_NOTES = {
    gil_delay.PAUSED: "The whole process was not running. It was stopped, throttled by its cgroup, "
    "or starved of CPU.",
    gil_delay.OWN_GIL: "C code held the GIL. The place is where the job was on letting it go, so "
    "the cause is there or just before.",
    gil_delay.OTHER_GIL: "Another thread held the GIL in C code. The place, if any, is where that "
    "thread was just afterwards.",
}


def _uses_device() -> bool:
    """Reads the flag of `is_initialized`, and so calls nothing of torch's or of the device's."""
    modules = (sys.modules.get(f"torch.{name}") for name in ("cuda", "xpu", "mtia"))
    return any(vars(module).get("_initialized") is True for module in modules if module)


class Watcher:
    def __init__(self, history: History, incidents: IncidentQueue) -> None:
        self._history = history
        self._incidents = incidents
        self._sampler = Sampler(history)
        self._recompiles = Recompiles(history, incidents)
        self._loops = blocked_loops.BlockedLoops(history, incidents)
        self._checkers: list[RuleChecker] = []
        self._first_unchecked = history.count
        self._first_unreported = history.count
        """It follows `_first_unchecked` once the incidents of those steps are in `_unplaced`."""
        self._last_captured = -1
        """The last step that a capture of ours has slowed down."""
        self._compile_time_ns = compiler.time_spent_ns()
        self._reported: list[tuple[int, int]] = []
        """Ranges of reported steps, whose samples may still be needed for a slowdown."""
        self._unplaced: list[tuple[dict[str, Any], Stack, int]] = []
        """Incidents whose place is still to be named, each with its stack and its deadline."""
        self._sample_due = 0
        self._tick_due = 0
        self._exiting = False

    def set_rules(self, rules: list[Rule]) -> None:
        kept = {checker.rule: checker for checker in self._checkers}
        earlier = self._history.steps(NORMAL_STEPS)
        self._checkers = [kept.get(rule) or RuleChecker(rule, earlier) for rule in rules]

    def tick(self, capturing: bool) -> float:
        """Returns the seconds until the next tick."""
        rules = [checker.rule for checker in self._checkers]
        slow_rules = [rule for rule in rules if rule.slow_factor or rule.slow_s]
        sampling = bool(slow_rules)
        if sampling and not capturing:
            self._sampler.sample(self._sample_due)
        has_loops = self._loops.tick(rules, 0 if capturing else self._tick_due, self._exiting)
        self._recompiles.tick(slow_rules, self._exiting)
        if capturing:
            self._last_captured = self._history.count
        if self._history.count > self._first_unchecked:
            self._check(self._history.steps(self._history.count - self._first_unchecked + 1))
        self._report_placed()
        number, began = self._history.running()
        now = monotonic_ns()
        if began:
            self._look_for_hang(number, now - began)
        pause = self._sample_interval(now - (began or now)) if sampling else _SLOWEST_SAMPLE_NS
        if sampling and has_loops:
            pause = min(pause, blocked_loops.SAMPLE_NS)
        self._tick_due = 0 if capturing else now + pause
        self._sample_due = self._tick_due if sampling else 0
        return pause / 1e9

    def on_exit(self) -> None:
        """Have the next tick report what is being held back. Safe on any thread."""
        self._exiting = True

    def has_unreported(self) -> bool:
        """Whether an incident may be still to come. Safe on any thread."""
        steps = self._history.steps(max(self._history.count - self._first_unreported, 0))
        slow = any(checker.is_slow(step) for checker in self._checkers for step in steps)
        held = self._unplaced or self._recompiles.has_unreported() or self._loops.has_unreported()
        return slow or bool(held)

    def _sample_interval(self, running: int) -> int:
        normal = min(checker.normal for checker in self._checkers)
        if running < 1.5 * normal + _OVERDUE_SAMPLE_NS:
            interval = max(_SAMPLE_NS, normal // _SAMPLES_PER_STEP)
        else:
            interval = max(_OVERDUE_SAMPLE_NS, running // _SAMPLES_PER_STEP)
        return min(interval, _SLOWEST_SAMPLE_NS)

    def _check(self, steps: list[Step]) -> None:
        before, self._compile_time_ns = self._compile_time_ns, compiler.time_spent_ns()
        for step in steps:
            if step.number < self._first_unchecked:
                continue
            self._first_unchecked = step.number + 1
            compiled = abs(self._compile_time_ns - before) > step.duration / 10
            if compiled or step.number <= self._last_captured:
                self._sampler.discard(step.number, step.number)
                continue
            found: dict[int, tuple[SlowSteps, list[str]]] = {}  # by first step; all end with `step`
            period = self._period(step)
            for checker in self._checkers:
                if (slow := checker.check(step, period)) is not None:
                    found.setdefault(slow.steps[0].number, (slow, []))[1].append(checker.rule.id)
            for first, (slow, rules) in found.items():
                incident, stack = self._explain(slow)
                deadline = monotonic_ns() + _WAIT_FOR_BASELINE_NS
                self._unplaced.append(({**incident, "rules": rules}, stack, deadline))
                self._reported.append((first, step.number))
        undecided = [checker.streak[0].number for checker in self._checkers if checker.streak]
        settled = min([*undecided, self._first_unchecked])
        for first, last in self._reported:
            self._sampler.discard(first, min(last, settled - 1))
        self._reported = [(first, last) for first, last in self._reported if last >= settled]
        self._sampler.add_to_baseline(before=settled)
        self._first_unreported = self._first_unchecked

    def _period(self, step: Step) -> Period | None:
        """Without a device, a long step in every ten is a stall like any other."""
        if not (any(checker.is_slow(step) for checker in self._checkers) and _uses_device()):
            return None
        steps = self._history.steps(self._history.count - step.number + _PERIOD_STEPS)
        steps = [each for each in steps if each.number < step.number]
        return period_ending_with([*steps, step])

    def _report_placed(self) -> None:
        """A place inside a framework takes a normal step to name, and a new watch has seen none."""
        while self._unplaced:
            (incident, stack, deadline), baseline = self._unplaced[0], self._sampler.baseline()
            can_wait = monotonic_ns() < deadline and not self._exiting
            if can_wait and not baseline and framework.start(stack):
                return
            places = (incident["where"], framework.describe(stack, baseline))
            self._incidents.add({**incident, "where": " in ".join(filter(None, places))})
            del self._unplaced[0]

    def _explain(self, slow: SlowSteps) -> tuple[dict[str, Any], Stack]:
        """An `Incident` message whose `where` lacks the place, and the stack of that place."""
        steps, count = slow.steps, len(slow.steps)
        total = sum(step.duration for step in steps)
        # The median lags behind a change of pace that has triggered no rule.
        normal = max(slow.normal, self._sampler.baseline_step_ns()) * count
        if normal > 0.9 * total:  # every step exceeds a fixed threshold, so explain all its time
            normal = 0
        excess = total - normal
        samples = self._sampler.of_steps(steps[0].number, steps[-1].number)
        baseline = [(sample.stack, sample.time) for sample in self._sampler.baseline()]
        stack = blame.culprit([(s.stack, s.time) for s in samples], baseline, normal, excess)
        kind, where = "slow", ""
        gc = sum(step.gc for step in steps)
        delays = {each: sum(s.time for s in samples if s.delay_cause == each) for each in _NOTES}
        delay_cause = next((cause for cause, time in delays.items() if time >= excess / 2), "")
        if delay_cause == gil_delay.PAUSED:
            kind = "paused"
        elif gc >= excess / 2:
            kind, where = "gc", "garbage collection"
        return {
            "kind": kind if count == 1 else "slowdown",
            "step": steps[0].number,
            "duration_ms": sorted(step.duration for step in steps)[count // 2] / 1e6,
            "normal_ms": slow.normal / 1e6 or None,
            "data_wait_ms": sum(step.data_wait for step in steps) / count / 1e6,
            "gc_ms": gc / count / 1e6,
            "where": where,
            "frames": stacks.frames(stack),
            "note": "" if kind == "gc" else _NOTES.get(delay_cause, ""),
        }, stack

    def _look_for_hang(self, number: int, running: int) -> None:
        reported = self._incidents.hang_reported_for(number)
        due = [c for c in self._checkers if running >= c.hang_ns() and c.rule.id not in reported]
        if not due:
            return
        stack = stacks.stack_of(self._history.thread)
        if compiler.is_compiling(stack):
            due = [c for c in due if running >= _HANG_FACTOR_WHILE_COMPILING * c.hang_ns()]
        if due and self._history.count == number == self._first_unchecked:
            self._incidents.add(
                {
                    "kind": "hang",
                    "step": number,
                    "duration_ms": running / 1e6,
                    "normal_ms": due[0].normal / 1e6 or None,
                    "where": framework.describe(stack, self._sampler.baseline()),
                    "frames": stacks.frames(stack),
                    "rules": [checker.rule.id for checker in due],
                    "note": "" if stack else "The thread that was taking steps has ended.",
                }
            )
