"""Checks the job's steps against the daemon's rules, and sends each incident with its samples.

It runs on the link thread, and the training thread does nothing for it. The daemon finds the cause.
"""

from __future__ import annotations

import sys
from time import monotonic_ns

from profd.agent._process import stacks
from profd.agent._process.pytorch import compiler
from profd.agent._run_log.run_log import RunLog
from profd.agent._shared.samples import Seen
from profd.agent._steps.history import History, Step
from profd.agent._watch.blocked_loops import BlockedLoops
from profd.agent._watch.incident_queue import IncidentQueue
from profd.agent._watch.periods import Period, period_ending_with
from profd.agent._watch.recompiles import Recompiles
from profd.agent._watch.slow_steps import NORMAL_STEPS, Rule, RuleChecker, SlowSteps

_TICK_S, _HANG_TICK_S = 0.1, 0.5
_SAMPLE_NS, _LOOP_SAMPLE_NS = 50_000_000, 25_000_000
_SAMPLES_PER_STEP = 40
_SAMPLES_SENT = 120
_PACE_STEPS = 3
_HANG_FACTOR_WHILE_COMPILING = 10
_PERIOD_STEPS = 500
_DEVICE_PATIENCE_NS = 3_000_000_000
"""So long the device may take to run a step that has ended. Then the host's time is judged."""


def _uses_device() -> bool:
    """Reads the flag of `is_initialized`, and so calls nothing of torch's or of the device's."""
    modules = (sys.modules.get(f"torch.{name}") for name in ("cuda", "xpu", "mtia"))
    return any(vars(module).get("_initialized") is True for module in modules if module)


class Watcher:
    def __init__(self, history: History, log: RunLog, incidents: IncidentQueue) -> None:
        self._history = history
        self._incidents = incidents
        self._log = log
        self._recompiles = Recompiles(history, incidents)
        self.loops = BlockedLoops(history, incidents)
        self._checkers: list[RuleChecker] = []
        self._first_unchecked = history.count
        self._first_unreported = history.count
        """It follows `_first_unchecked` once the incidents of those steps are queued."""
        self._last_captured = -1
        """The last step that a capture of ours has slowed down."""
        self._compile_time_ns = compiler.time_spent_ns()
        self._exiting = False

    def set_rules(self, rules: list[Rule]) -> None:
        kept = {checker.rule: checker for checker in self._checkers}
        earlier = self._steps(NORMAL_STEPS)
        self._checkers = [kept.get(rule) or RuleChecker(rule, earlier) for rule in rules]

    def tick(self, capturing: bool) -> float:
        """Returns the seconds until the next tick."""
        self.loops.tick([checker.rule for checker in self._checkers], capturing, self._exiting)
        self._recompiles.tick(self._slow_rules(), self._exiting)
        if capturing:
            self._last_captured = self._history.count
        if self._history.count > self._first_unchecked:
            self._check(self._history.steps(self._history.count - self._first_unchecked + 1))
        number, began = self._history.running()
        if began:
            self._look_for_hang(number, monotonic_ns() - began)
        return _TICK_S if self._slow_rules() else _HANG_TICK_S

    def sample_interval_ns(self) -> int:
        """The longest that will do, or zero if it needs no samples.

        It needs them all the time: when a step turns out to be slow, its cause may already be over.
        """
        if not self._slow_rules():
            return 0
        if self.loops.has_loops:
            return _LOOP_SAMPLE_NS
        return max(_SAMPLE_NS, min(c.normal for c in self._checkers) // _SAMPLES_PER_STEP)

    def on_exit(self) -> None:
        """Have the next tick report what is being held back. Safe on any thread."""
        self._exiting = True

    def has_unreported(self) -> bool:
        """Whether an incident may be still to come. Safe on any thread."""
        steps = self._steps(max(self._history.count - self._first_unreported, 0))
        slow = any(checker.is_slow(step) for checker in self._checkers for step in steps)
        return slow or self._recompiles.has_unreported() or self.loops.has_unreported()

    def _steps(self, last: int) -> list[Step]:
        """A host that runs ahead and then waits has no slow step, if the device keeps its pace."""
        return list(map(self._history.at_device_pace, self._history.steps(last)))

    def _awaits_device(self, step: Step) -> bool:
        patience = min([_DEVICE_PATIENCE_NS, *(checker.hang_ns() for checker in self._checkers)])
        is_new = monotonic_ns() - step.end < patience
        return 0 < self._history.device.next_step <= step.number and is_new and not self._exiting

    def _slow_rules(self) -> list[Rule]:
        return [c.rule for c in self._checkers if c.rule.slow_factor or c.rule.slow_s]

    def _check(self, steps: list[Step]) -> None:
        before, self._compile_time_ns = self._compile_time_ns, compiler.time_spent_ns()
        for on_host in steps:
            if on_host.number < self._first_unchecked:
                continue
            compiled = abs(self._compile_time_ns - before) > on_host.duration / 10
            is_judged = not compiled and on_host.number > self._last_captured
            if is_judged and self._awaits_device(on_host):
                self._compile_time_ns = before
                break
            step, self._first_unchecked = self._history.at_device_pace(on_host), on_host.number + 1
            if not is_judged:
                continue
            found: dict[int, tuple[SlowSteps, list[str]]] = {}  # by first step; all end with `step`
            period = self._period(step)
            for checker in self._checkers:
                if (slow := checker.check(step, period)) is not None:
                    found.setdefault(slow.steps[0].number, (slow, []))[1].append(checker.rule.id)
            for slow, rules in found.values():
                self._report(slow, rules)
        self._first_unreported = self._first_unchecked

    def _period(self, step: Step) -> Period | None:
        """For a device with no events. Without one, a long step in every ten is just a stall."""
        is_slow = any(checker.is_slow(step) for checker in self._checkers)
        if not (is_slow and _uses_device()) or step.number in self._history.device.of_step:
            return None
        steps = self._history.steps(self._history.count - step.number + _PERIOD_STEPS)
        steps = [each for each in steps if each.number < step.number]
        return period_ending_with([*steps, step])

    def _report(self, slow: SlowSteps, rules: list[str]) -> None:
        steps, count = list(slow.steps), len(slow.steps)
        usual, pace = self._usual_before(steps[0].number, rules)
        during = self._log.during(steps)
        delays, others = [s for s in during if s.delay], [s for s in during if not s.delay]
        stride = len(others) // _SAMPLES_SENT + 1
        others = [seen._replace(ns=seen.ns * stride) for seen in others[::stride]]
        self._incidents.add(
            {
                "kind": "slow" if count == 1 else "slowdown",
                "step": steps[0].number,
                "duration_ms": sorted(step.duration for step in steps)[count // 2] / 1e6,
                "normal_ms": slow.normal / 1e6 or None,
                "data_wait_ms": sum(step.data_wait for step in steps) / count / 1e6,
                "gc_ms": sum(step.gc for step in steps) / count / 1e6,
                "rules": rules,
            },
            during=[*delays[:_SAMPLES_SENT], *others],
            usual=usual,
            steps=count,
            total_ns=sum(step.duration for step in steps),
            usual_ns=max(slow.normal, pace),
        )

    def _usual_before(self, number: int, rules: list[str]) -> tuple[list[Seen], int]:
        """Samples of the latest steps that triggered none of these rules, and their length.

        The median lags behind a change of pace that has triggered no rule.
        """
        checkers = [checker for checker in self._checkers if checker.rule.id in rules]
        steps = self._steps(self._history.count - number + _PERIOD_STEPS)
        steps = [s for s in steps if s.number < number and not any(c.is_slow(s) for c in checkers)]
        lengths = sorted(step.duration for step in steps[-_PACE_STEPS:])
        pace = lengths[len(lengths) // 2] if lengths else 0
        alike = {step.number for step in steps if pace / 2 <= step.duration <= 2 * pace}
        return self._log.of_steps(alike, _SAMPLES_SENT), pace

    def _look_for_hang(self, number: int, running: int) -> None:
        reported = self._incidents.hang_reported_for(number)
        due = [c for c in self._checkers if running >= c.hang_ns() and c.rule.id not in reported]
        if not due:
            return
        stack = stacks.stack_of(self._history.thread)
        if compiler.is_compiling(stack):
            due = [c for c in due if running >= _HANG_FACTOR_WHILE_COMPILING * c.hang_ns()]
        if due and self._history.count == number == self._first_unchecked:
            rules = [checker.rule.id for checker in due]
            self._incidents.add(
                {
                    "kind": "hang",
                    "step": number,
                    "duration_ms": running / 1e6,
                    "normal_ms": due[0].normal / 1e6 or None,
                    "rules": rules,
                    "note": "" if stack else "The thread that was taking steps has ended.",
                },
                during=[Seen(stack, running)],
                usual=self._usual_before(number, rules)[0],
            )
