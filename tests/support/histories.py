"""Made-up runs, as the buckets that a daemon would roll up."""

import random
from collections import Counter
from math import exp, inf, sqrt

from profd._diagnosis.history.buckets import aged, line_times
from profd._diagnosis.history.changes import Changes, advance
from profd.daemon._store.run_file import WIDTHS_S
from profd.model import Bucket, Gauge

START = 1_790_000_000.0
PYTHON, RUNNING, SLEEP = "Python", "Python or operators", "sleep or I/O"
AUDIT, FORWARD, BACKWARD, PREPARE, EVALUATE = (
    f"{name} (/job/train.py:{line})"
    for name, line in (("audit", 9), ("forward", 20), ("train", 41), ("prepare", 30), ("test", 50))
)
MODEL = {
    (FORWARD, RUNNING): 0.3,
    (BACKWARD, RUNNING): 0.45,
    ("train (/job/train.py:42)", RUNNING): 0.1,
    (PREPARE, PYTHON): 0.1,
    ("train (/job/train.py:38)", "waiting for input"): 0.05,
}
"""Each line's share of a usual step."""
SAMPLES_PER_S = 22


class Machine:
    """Its speed wanders and jumps, and neighbours take its cores, as often as the arguments say."""

    def __init__(self, chance, jitter=0.02, wander=0.0, jumps_s=inf, busy_s=inf):
        self._chance, self._jitter, self._wander = chance, jitter, wander
        self._jumps_s, self._busy_s = jumps_s, busy_s
        self._drift = self._level = self._busy = 0.0
        self._pains = {}

    def after(self, seconds):
        """How much each line is stretched, and the share of the time that waits for a core."""
        chance, kept = self._chance, exp(-seconds / 60)
        self._drift = kept * self._drift + chance.gauss(0, self._wander * sqrt(1 - kept**2))
        if chance.random() < seconds / self._jumps_s:
            self._level = chance.choice((0, chance.uniform(0.1, 0.6)))
        if chance.random() < seconds / self._busy_s:
            self._busy = 0 if self._busy else chance.uniform(0.1, 0.8)
        slowness = self._drift + self._level + chance.gauss(0, self._jitter)

        def stretch(line):
            pain = self._pains.setdefault(line, chance.uniform(0.75, 1.3))
            spins = 1 + self._busy * (2 * pain if line[1] == RUNNING else 1)
            return 1 if line[1] == SLEEP else exp(slowness * pain) * spins

        return stretch, self._busy / (1 + self._busy)


def series(seed, seconds, step_s=0.05, lines=lambda time: MODEL, evaluation=None, **machine):
    """`lines` gives the shares at a time. `evaluation` has its period and length, in seconds."""
    chance = random.Random(seed)
    host = Machine(chance, **machine)
    time, step, evaluated = 0.0, 1, 0.0
    while time < seconds:
        stretch, waiting = host.after(max(2, step_s))
        times = {line: share * step_s * stretch(line) for line, share in lines(time).items()}
        steps = max(round(2 / sum(times.values())), 1)
        if evaluation and time - evaluated >= evaluation[0]:
            evaluated, steps, times[EVALUATE, RUNNING] = time, 1, evaluation[1]
        length = steps * sum(times.values())
        count = min(int(SAMPLES_PER_S * length), 2000)
        seen = Counter(chance.choices(list(times), list(times.values()), k=count))
        yield Bucket(
            start=START + time,
            seconds=length,
            step=step,
            steps=steps,
            typical_ms=1e3 * step_s,
            core_wait_s=waiting * length,
            samples=count,
            lines=line_times(seen, length / count),
            gauges=(Gauge(name="memory_bytes", value=2e9),),
        )
        time, step = time + length, step + steps


def adding(line, share, since, until=inf, ramp_s=0):
    """For `series`: one line gains this share of the usual step."""

    def lines(time):
        grown = min((time - since) / ramp_s, 1) if ramp_s else 1
        gain = share * grown if since <= time < until else 0
        return {**MODEL, line: MODEL.get(line, 0) + gain}

    return lines


def changes_in(buckets):
    """Every ten seconds it looks, and ages the buckets, as a daemon does."""
    changes, fresh, first = Changes(), [], None
    tiers = [[] for _ in range(len(WIDTHS_S) + 1)]

    def read(since):
        return [each for tier in reversed(tiers) for each in tier if each.end > since]

    for bucket in buckets:
        first = first or bucket.start
        fresh.append(bucket)
        if bucket.end - fresh[0].start >= 10:
            tiers[0] += fresh
            changes, fresh = advance(changes, fresh, read, first), []
            for at, (age_s, width_s) in enumerate(WIDTHS_S):
                until = (bucket.end - age_s) // width_s * width_s
                if tiers[at] and tiers[at][0].start < until:
                    tiers[at + 1] += aged([e for e in tiers[at] if e.start < until], width_s)
                    tiers[at] = [each for each in tiers[at] if each.start >= until]
    return changes.found
