"""The ways in which two sides' times can be split between the job and its machine.

Each reading makes the same assumption for both sides. Where the machine treated them alike, all
agree. The more it did not, the further they spread, and only what holds in all of them is a change.
"""

from __future__ import annotations

from itertools import product
from math import exp, log
from typing import NamedTuple

from profd.trace._diff import speed
from profd.trace._diff.cores import Load
from profd.trace._diff.measured import Measured

DRIFT = 0.1
"""Two runs of one job differ by this share, if nothing shows how fast their machine was."""
_HIDDEN_DRIFT = 0.03
"""The same on a steady machine, beyond what the yardstick shows."""
_YARDSTICK_ERROR = 0.5
"""Of the change of speed that it shows. It errs mostly by showing too little."""


class Kept(NamedTuple):
    """The share of one side's time that is the job's."""

    step: float
    host: float
    """Of work on the host, whether or not a device hides it."""


class Reading(NamedTuple):
    a: Kept
    b: Kept

    @property
    def shift(self) -> float:
        """What it adds to the logarithm of B/A."""
        return log(self.b.step / self.a.step)


class Readings:
    def __init__(self, a: Measured, b: Measured) -> None:
        self._loads = a.load, b.load
        stretched = log((1 - a.load.likely) / (1 - b.load.likely))
        self.slowdown = speed.slowdown(a.speed, b.speed, stretched)
        shown, sure, most = self.slowdown or (0, 0, 0)
        # Taking the waits out of one side alone would favour it.
        self.knows_load = knows_load = a.knows_load and b.knows_load
        likely = (a.load.likely, b.load.likely) if knows_load else (0, 0)
        seen = min(a.speed.coverage, b.speed.coverage) if self.slowdown and knows_load else 0
        self.likely = self._read(likely, sure + (shown - sure) * seen if seen else 0)

        # If one side had time to spare, the other's wait may only have used up its own.
        self.spare_ms = spare = max(side.load.slack * side.step.value for side in (a, b))
        waits = [
            likely,
            tuple(max(side.load.likely - spare / max(side.step.value, 1e-9), 0) for side in (a, b)),
            (a.load.most, b.load.most),
            *product(*((load.likely, load.likely + load.doubt) for load in self._loads)),
        ]
        drift = max(_hidden_drift(side, seen) for side in (a, b))
        ends = sorted((sure * (1 - _YARDSTICK_ERROR / 2) * seen, most * (1 + _YARDSTICK_ERROR)))
        speeds = ends[0] - drift, ends[1] + drift
        self.all = {self.likely, *(self._read(*pair) for pair in product(waits, speeds))}

    @property
    def most_lost(self) -> tuple[float, float]:
        """The largest share of each side's step that can be the machine's."""
        return 1 - min(x.a.step for x in self.all), 1 - min(x.b.step for x in self.all)

    def _read(self, waits: tuple[float, ...], log_slowdown: float) -> Reading:
        a, b = self._loads
        return Reading(_kept(a, waits[0], -log_slowdown), _kept(b, waits[1], log_slowdown))


def _hidden_drift(side: Measured, seen: float) -> float:
    """A long operator or a loop in Python feels a restless machine in a way of its own."""
    unrest = side.speed.unrest
    unlike = max(1 - side.speed.among_small_calls / (1 - side.load.likely), 0)
    beside = _HIDDEN_DRIFT + unlike * (DRIFT - _HIDDEN_DRIFT if unrest is None else unrest / 2)
    return seen * beside + (1 - seen) * (log(1 + DRIFT) + (unrest or 0) / 2)


def _kept(load: Load, wait: float, log_slowdown: float) -> Kept:
    """The slower side is brought to the speed of the other."""
    # A wait beyond the thread's own is a helper's, whose work is then the rest of the step.
    running = load.awake - wait if wait < load.awake else 1 - wait
    lost = wait + running * (1 - exp(-max(log_slowdown, 0)))
    host = 1 - lost / max(wait + running, 1e-9)
    return Kept(1 - min(lost, load.exposed), host)
