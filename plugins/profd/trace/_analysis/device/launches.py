"""Ties each of a rank's kernels, copies and memsets to the host's call that launched it."""

from __future__ import annotations

import numpy as np

from profd.trace._analysis.calls import Calls
from profd.trace._analysis.intervals import innermost
from profd.trace._analysis.roles import Role
from profd.trace._model import Ints, Mask, Trace
from profd.trace._queries import correlation_ids, rows_by


class Launches:
    """Columns with a value for each of the device's calls."""

    def __init__(self, trace: Trace, calls: Calls, on_device: Calls) -> None:
        runtime = np.flatnonzero(calls.having(Role.RUNTIME, Role.SYNC))
        given, wanted = (
            np.array(correlation_ids(trace.events, trace.arguments, rows), np.int64)
            for rows in (calls.row[runtime], on_device.row)
        )
        # A runtime call and the driver call inside it share an id, and the first is taken.
        ids, first = np.unique(np.append(-1, given), return_index=True)
        at = np.minimum(np.searchsorted(ids, wanted), len(ids) - 1)
        self.call: Ints = np.where(ids[at] == wanted, np.append(-1, runtime)[first][at], -1)
        """An index into the rank's calls, or -1 if the trace lacks the launch."""
        self._unanswered = np.zeros(len(calls), np.bool_)
        self._unanswered[runtime] = (given >= 0) & ~np.isin(given, wanted)
        self.found = self.call >= 0
        self.track = np.where(self.found, calls.track[self.call], -1).astype(np.int32)
        self.start: Ints = np.where(self.found, calls.start[self.call], on_device.start)
        self.end: Ints = self.start + calls.duration[self.call] * self.found

    def unanswered_share(self, chosen: Mask) -> float:
        """The share of these calls of the rank's whose id no work on the device has."""
        return float(self._unanswered[chosen].mean()) if chosen.any() and self.found.any() else 0.0

    def inside(self, calls: Calls) -> Ints:
        """The index of the innermost of these host calls around each launch, or -1."""
        return calls_around(calls, self.track, self.start)


def calls_around(calls: Calls, tracks: np.ndarray, times: Ints) -> Ints:
    """The index of the innermost call that runs at each time on its track, or -1."""
    found = np.full(len(times), -1, np.int64)
    by_track = rows_by(calls.track)
    for track, asked in rows_by(tracks).items():
        if (own := by_track.get(track)) is not None:
            start = calls.start[own]
            inner = innermost(start, start + calls.duration[own], times[asked])
            found[asked] = np.append(own, -1)[inner]
    return found
