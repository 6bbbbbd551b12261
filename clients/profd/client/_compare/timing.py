"""Runs rounds until the change is sure, or the time is up."""

from __future__ import annotations

import random
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from math import ceil, hypot, inf, lcm
from statistics import mean, median

from profd.client._compare.estimate import MIN_ROUNDS, Estimate, Round, estimate
from profd.client._compare.launch import Launch, OutOfTime
from profd.client._compare.periods import period_of
from profd.client._compare.sides import Sides
from profd.client._compare.turns import Turn, take_turn

_TURN_S = 0.1
"""Short, so that both sides of a round meet the same machine."""
_LONG_TURN_S = 3.0
_LONGEST_PERIOD_S = 20.0
_STEPS_PER_HELPER = 16
"""A worker's read or sleep goes on while it is frozen. So many steps make that gain small."""
_MAX_HELPERS = 32
_SETTLING = 0.2
"""This share of each launch's rounds counts as more warm-up."""
_LEAST_S = {"change": 4.0, "noise": 15.0, "unknown": 15.0}
"""Of both sides together. A rare cost, such as a checkpoint, must have had time to show."""
_UNLIKE = 0.03
"""With more luck than this, a launch would hide a change of 5% however long it ran."""
_LOOK_EVERY = 1.2
"""Each look is a chance to be wrong, so they grow rarer as the rounds grow."""


class Timing:
    def __init__(self, sides: Sides) -> None:
        self.estimate: Estimate | None = None
        self.period = self._suspected = 1
        self.turns: dict[int, list[tuple[Turn, Turn]]] = defaultdict(list)
        """By the number of the launch."""
        self._sides = sides
        self._rounds: dict[int, list[Round]] = defaultdict(list)
        self._planned: tuple[int, int] | None = None

    def run(self, until: float, limit: float | None, on_message: Callable[[str], None]) -> None:
        """Up to the monotonic time `until` if it has an estimate by then."""
        sides, count, next_look = self._sides, 0, 0.0
        with suppress(OutOfTime):
            while not self.estimate or time.monotonic() + sides.start_s < until:
                self._add(sides.each(self._take))
                self._planned, count = None, count + 1
                if count < next_look and sides.a.launch:
                    continue
                next_look = count * _LOOK_EVERY
                if self._look() and self.estimate:
                    low, high = self.estimate.low, self.estimate.high
                    on_message(f"Timing: {count} rounds, between {low:+.1%} and {high:+.1%}")
                    if self.estimate.is_sure(limit):
                        if self._has_seen_enough(self.estimate):
                            return
                    elif self._needs_launch():
                        sides.close()
                        next_look = count + MIN_ROUNDS
        self._look()

    def step_s(self) -> float:
        """The mean of both sides, in the faster of the latest rounds or else in the warm-up."""
        if paces := sorted(mean(a.lengths + b.lengths) for a, b in self._latest()[-40:]):
            return max(paces[len(paces) // 4] / 1e9, 1e-6)
        reports = (side.warm_up for side in self._sides.both)
        return max(median(t for each in reports if each for t in each.lengths or [1]) / 1e9, 1e-6)

    def whole_periods(self, seconds: float, at_least: int) -> int:
        return ceil(max(seconds / self.step_s(), at_least) / self.period) * self.period

    def _take(self, launch: Launch) -> Turn:
        self._planned = self._planned or self._plan()
        return take_turn(launch, *self._planned)

    def _plan(self) -> tuple[int, int]:
        """The steps to run in, and the steps to time."""
        reports = [side.warm_up for side in self._sides.both if side.warm_up]
        step_s = self.step_s()
        if self._sides.one_at_a_time:
            steps = self.whole_periods(_LONG_TURN_S, 2)
            return int(_SETTLING * min(steps, self._sides.fewest_steps)), steps
        # A DataLoader has a thread for each of its workers.
        helpers = min(max(each.threads for each in reports) - 1, _MAX_HELPERS)
        is_cold = step_s < _TURN_S or any(each.on_device for each in reports)
        run_in = min(max(helpers, 0) + is_cold, int(min(self._sides.fewest_steps / 4, 1e9)))
        seconds = min(max(_TURN_S, _STEPS_PER_HELPER * helpers * step_s), _LONG_TURN_S)
        # Of varying length, or a period that is not yet known could hide in the run-in.
        return run_in, self.whole_periods(seconds, max(3 * run_in, 1)) + (
            random.randint(0, 1) if self.period == 1 else 0
        )

    def _add(self, pair: tuple[Turn, Turn]) -> None:
        a, b = pair
        launch = self._sides.launches
        if steps := min(len(a.lengths), len(b.lengths)):
            self.turns[launch].append(pair)
            # Only the same steps are paired, and one side may have ended first.
            in_a, in_b = (
                sum(turn.lengths[:steps]) * (1 - turn.machine_share) / 1e9 for turn in pair
            )
            is_busy, luck = a.is_busy or b.is_busy, steps * (b.fault_s - a.fault_s)
            self._rounds[launch].append(Round(in_a, in_b, steps, is_busy, launch, luck))

    def _look(self) -> bool:
        """Returns False if it has found a period, and so has begun again."""
        found = [period_of(self.lengths(side)) for side in (0, 1)]
        longest = _LONGEST_PERIOD_S / self.step_s()
        period = lcm(*found) if lcm(*found) <= longest else max(found)
        is_confirmed, self._suspected = period == self._suspected, period
        if is_confirmed and self.period % period and period <= longest and not self._has_run_whole:
            self.period = period
            self._rounds.clear()
            return False
        settled = map(_settled, self._rounds.values())
        self.estimate = estimate([each for rounds in settled for each in rounds]) or self.estimate
        return True

    def lengths(self, side: int) -> dict[int, int]:
        """By step, in the launch that has timed most."""
        launches = (
            {n: t for pair in pairs for n, t in enumerate(pair[side].lengths, pair[side].first)}
            for pairs in self.turns.values()
        )
        return max(launches, key=len, default={})

    def memory(self, side: int) -> dict[str, int]:
        """The peaks, which both sides have reached in the same steps."""
        turns = [pair[side] for pairs in self.turns.values() for pair in pairs]
        return max(turns, key=lambda turn: turn.first).memory if turns else {}

    @property
    def _has_run_whole(self) -> bool:
        return self._sides.fewest_steps < inf

    def _latest(self) -> list[tuple[Turn, Turn]]:
        return next(reversed(self.turns.values()), [])

    def _has_seen_enough(self, found: Estimate) -> bool:
        times = [sum(each.a + each.b for each in rounds) for rounds in self._rounds.values()]
        # Each launch takes the same first steps again.
        timed = sum(times) if self._sides.one_at_a_time else max(times, default=0)
        return self._has_run_whole or timed >= _LEAST_S[found.significance]

    def _needs_launch(self) -> bool:
        """Whether another launch would narrow the interval more than this one's rounds."""
        own = estimate(_settled(self._rounds[self._sides.launches]))
        if own is None or self._sides.one_at_a_time:
            return False
        return own.by_rounds < hypot(own.by_launches, own.by_luck) or (
            own.by_luck > max(_UNLIKE, abs(own.change) / 2)
        )


def _settled(rounds: list[Round]) -> list[Round]:
    return rounds[int(_SETTLING * len(rounds)) :]
