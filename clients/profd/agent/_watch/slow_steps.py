"""Decides which steps trigger a rule. There is no torch, clock or I/O in here.

A step is *slow* if it reaches the rule's threshold. Five slow steps in a row that also last a
second are a *slowdown*, which is reported once. After that, a rule with a factor applies to the new
pace, and a rule with a fixed duration stays quiet until a step is below it again. Among slow steps,
one that is twice as long as the rest is still reported.
"""

from collections import deque
from typing import NamedTuple

from profd.agent._shared.stall import hang_threshold_s
from profd.agent._steps.history import Step
from profd.agent._watch.periods import Period

STARTUP_STEPS = 10
"""The first steps fill caches and choose kernels, so they trigger no rule."""
MIN_EXCESS_NS = 50_000_000
"""A factor ignores a single step that is over by less than this, which is scheduling jitter."""
NORMAL_STEPS = 101
_SLOWDOWN_STEPS = 5
_SLOWDOWN_NS = 1_000_000_000
_MIN_STEPS_FOR_MEDIAN = 5


class Rule(NamedTuple):
    id: str
    slow_factor: float | None
    slow_s: float | None
    hang_s: float | None


class SlowSteps(NamedTuple):
    """One slow step or the steps of a slowdown, and the median duration before them."""

    steps: tuple[Step, ...]
    normal: int


class RuleChecker:
    def __init__(self, rule: Rule, earlier: list[Step]) -> None:
        self.rule = rule
        self.streak: list[Step] = []
        """The slow steps in a row, until they are reported as a slowdown."""
        self._slowdown_reported = False
        self._durations = deque((step.duration for step in earlier), maxlen=NORMAL_STEPS)
        self.normal = self._median()
        """The median duration of a step, or zero while too few are known."""

    def hang_ns(self) -> float:
        return hang_threshold_s(self.rule.hang_s or float("inf"), self.normal / 1e9) * 1e9

    def is_slow(self, step: Step) -> bool:
        return step.number >= STARTUP_STEPS and step.duration >= self._threshold(self.normal)

    def check(self, step: Step, period: Period | None = None) -> SlowSteps | None:
        """Take the next step, and return what should be reported now.

        If it ends a `period` of the device's, it must be slow by that measure too.
        """
        normal, streak = self.normal, self.streak
        if not self.is_slow(step) or (period and period.duration < self._threshold(period.usual)):
            self._slowdown_reported = False
            self._count_as_normal([*streak, step])
            return None
        if self._slowdown_reported:
            self._count_as_normal([step])
            return SlowSteps((step,), normal) if _stands_out(step, normal) else None
        streak.append(step)
        if len(streak) < _SLOWDOWN_STEPS:
            jitter = self.rule.slow_factor and step.duration - normal < MIN_EXCESS_NS
            return None if jitter else SlowSteps((step,), normal)
        lasted = step.end - streak[0].end + streak[0].duration
        if _stands_out(step, (lasted - step.duration) // (len(streak) - 1)):
            return SlowSteps((step,), normal)
        if lasted < _SLOWDOWN_NS:
            return None
        self._slowdown_reported = self.rule.slow_factor is None
        self._durations.clear()
        self._count_as_normal(streak)
        return SlowSteps(tuple(streak), normal)

    def _threshold(self, normal: int) -> float:
        if self.rule.slow_factor is not None and normal:
            return self.rule.slow_factor * normal
        return self.rule.slow_s * 1e9 if self.rule.slow_s else float("inf")

    def _count_as_normal(self, steps: list[Step]) -> None:
        self._durations.extend([step.duration for step in steps])
        self.normal, self.streak = self._median(), []

    def _median(self) -> int:
        count = len(self._durations)
        return sorted(self._durations)[count // 2] if count >= _MIN_STEPS_FOR_MEDIAN else 0


def _stands_out(step: Step, pace: int) -> bool:
    return step.duration >= max(2 * pace, pace + MIN_EXCESS_NS)
