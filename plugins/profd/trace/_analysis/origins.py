"""Says where each operator and kernel comes from: its line, and the operator that launched it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from profd.trace._analysis.operator_stacks import operator_lines
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import WORK
from profd.trace._model import Ints, Trace


class Origins:
    """Columns with a value for each of `rows`."""

    def __init__(self, trace: Trace, ranks: Sequence[RankTime], rows: Ints) -> None:
        self.lines: dict[str | None, int] = {None: 0}
        self.line = np.zeros(len(rows), np.int64)
        """A value of `lines`."""
        self.away = np.zeros(len(rows), np.int64)
        """How many nanoseconds from the operator its line was sampled. Zero if the line is sure."""
        self.launcher = np.full(len(rows), -1, np.int64)
        """For a device's work, the row of the operator that launched it."""
        self._position = np.full(len(trace.events), -1, np.int32)
        self._position[rows] = np.arange(len(rows))
        for rank in ranks:
            self._add_rank(rank)

    def _add_rank(self, rank: RankTime) -> None:
        work = rank.calls.take(rank.calls.having(*WORK) & (self._position[rank.calls.row] >= 0))
        at, track, time = self._position[work.row], work.track, work.start + work.duration // 2
        if device := rank.device:
            own, launches = self._position[device.calls.row], device.launches
            launchers = np.append(device.operators.row, -1)[device.operator]
            self.launcher[own[own >= 0]] = launchers[own >= 0]
            found = launches.found & (own >= 0)
            at = np.append(at, own[found])
            track = np.append(track, launches.track[found])
            time = np.append(time, launches.start[found])
        if rank.all_samples or len(rank.python_rows):
            self.line[at], self.away[at] = operator_lines(rank, time, track, self.lines)
