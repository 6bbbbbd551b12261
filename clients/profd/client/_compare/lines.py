"""Shares the change out among source lines, from captures that the sides take in turns."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from profd._diagnosis.states import State
from profd.client._compare.estimate import CONFIDENCE, MIN_ROUNDS, margin
from profd.model.comparison import UNSAMPLED
from profd.model.diff import LineChange
from profd.model.summary import Line, Summary
from profd.trace._diff.source_lines import Read, match_lines

_MIN_SHARE_OF_STEP = 0.005
_WOBBLE = 0.25
"""The machine alone moves a line's share by this much, which only several captures can measure."""


class Look(NamedTuple):
    """One capture."""

    summary: Summary
    samples: float
    is_busy: bool


def changed_lines(
    pairs: Sequence[tuple[Look, Look]], step_ms: tuple[float, float], reads: tuple[Read, Read]
) -> tuple[LineChange, ...]:
    """A capture gives only the shares of its lines. The timed steps say of how much."""
    pairs = [pair for pair in pairs if all(_shares(look.summary) for look in pair)]
    quiet = [pair for pair in pairs if not any(look.is_busy for look in pair)]
    if not (pairs := quiet if 2 * len(quiet) >= min(len(pairs), MIN_ROUNDS) else pairs):
        return ()
    shares = [[_shares(pair[side].summary) for pair in pairs] for side in (0, 1)]
    of_a, of_b = ({where for each in side for where in each} for side in shares)
    keys = match_lines(of_a, of_b, *reads)
    columns = {key: at for at, key in enumerate({*keys[0].values(), *keys[1].values()})}
    times = np.zeros((2, len(pairs), len(columns)))
    names: dict[int, dict[tuple[int, str], float]] = defaultdict(lambda: defaultdict(float))
    for side in (0, 1):
        for row, found in enumerate(shares[side]):
            for where, share in found.items():
                times[side, row, column := columns[keys[side][where]]] += share * step_ms[side]
                names[column][side, where] += share
    a, b = times.mean(axis=1)
    # Few captures can agree by chance, but never be surer than their samples allow.
    samples = [sum(pair[side].samples for pair in pairs) for side in (0, 1)]
    variance = sum(
        t * abs(step - t) / n for t, step, n in zip((a, b), step_ms, samples, strict=True)
    )
    noise = stats.norm.ppf((1 + CONFIDENCE) / 2) * np.sqrt(variance)
    if len(pairs) >= MIN_ROUNDS:
        noise = np.maximum(noise, margin(times[1] - times[0]))
    else:
        noise = np.maximum(noise * np.sqrt(MIN_ROUNDS / len(pairs)), _WOBBLE * np.minimum(a, b))
    noise = np.maximum(noise, _MIN_SHARE_OF_STEP * max(step_ms))
    changes = (
        LineChange(
            where=max(names[at].items(), key=lambda each: (each[0][0], each[1]))[0][1],
            change_ms=float(b[at] - a[at]),
            a_ms=float(a[at]),
            b_ms=float(b[at]),
            noise_ms=float(noise[at]),
        )
        for at in np.flatnonzero(abs(b - a) > noise).tolist()
    )
    return tuple(sorted(changes, key=lambda each: -abs(each.change_ms)))


def _shares(summary: Summary) -> dict[str, float]:
    """Time with no line keeps its share, or the other lines would be blamed for it."""
    times = {line.where or UNSAMPLED: _own_ms(line) for line in summary.lines}
    whole = sum(times.values())
    return {where: time / whole for where, time in times.items() if time > 0}


def _own_ms(line: Line) -> float:
    foreign = (line.states.get(state.value, 0) for state in (State.CORE, State.PROFILER))
    return line.step_ms - sum(foreign)
