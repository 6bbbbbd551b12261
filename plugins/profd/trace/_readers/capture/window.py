"""Cuts a target's events down to its recorded steps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from profd.trace._model import FLOWS, METADATA, Events, Ints, Kind, Mask, classify
from profd.trace._queries import correlation_ids, rows_by
from profd.trace._readers.builder import Builder
from profd.trace._readers.capture.spans import StepLine


class Window:
    """The time that the recorded steps cover: one range for each cycle of the capture."""

    def __init__(self, start: Ints, end: Ints) -> None:
        order = np.argsort(start)
        start, end = start[order], np.maximum.accumulate(end[order])
        gap = np.flatnonzero(start[1:] > end[:-1])
        self._start = np.concatenate((start[:1], start[gap + 1]))
        self._end = np.concatenate((end[gap], end[-1:]))

    @classmethod
    def of(cls, steps: Sequence[StepLine]) -> Window:
        times = np.array([(step.start, step.end) for step in steps], np.int64).reshape(-1, 2)
        return cls(times[:, 0], times[:, 1])

    def overlaps(self, start: Ints, end: Ints) -> Mask:
        first, last = self._range_indices(start, end)
        return first <= last

    def holds(self, times: Sequence[int]) -> Mask:
        column = np.array(times, np.int64)
        return self.overlaps(column, column)

    def clip(self, start: Ints, end: Ints) -> tuple[Ints, Ints]:
        """Cut spans at the window's edges. Every span given must overlap the window."""
        first, last = self._range_indices(start, end)
        return np.maximum(start, self._start[first]), np.minimum(end, self._end[last])

    def _range_indices(self, start: Ints, end: Ints) -> tuple[Ints, Ints]:
        """The first and last range that each span overlaps. If there is none, first > last."""
        first = np.searchsorted(self._end, start, "right")
        return first, np.searchsorted(self._start, np.maximum(end, start + 1), "left") - 1


def cut_to_window(events: Events, window: Window, builder: Builder) -> Events:
    """Drop the events outside the window, and clip the host's spans that cross its edges."""
    kinds = classify(events, builder.names.keys_in_order)
    on_device = (kinds == Kind.DEVICE) | (kinds == Kind.DEVICE_SCOPE)
    # Kineto's notes about its own window sit in processes named "Spans", "Traces" and "".
    is_process = np.array(
        [isinstance(key[1], int) for key in builder.tracks.keys_in_order], np.bool_
    )
    keep = window.overlaps(events.start, events.end)
    _keep_launched_kernels(events, kinds, keep, builder)
    _keep_whole_flows(events, np.isin(events.track, events.track[on_device]), keep)
    keep = (keep | (events.phase == METADATA)) & is_process[events.track]

    rows = np.flatnonzero(keep & ~on_device & (kinds != Kind.OTHER))
    start, end = window.clip(events.start[rows], events.end[rows])
    for row in rows[end - start != events.duration[rows]].tolist():
        builder.add_args(events, row, {"clipped": True})
    events.start[rows], events.duration[rows] = start, end - start
    return events.take(keep)


def _keep_launched_kernels(events: Events, kinds: np.ndarray, keep: Mask, builder: Builder) -> None:
    """Keep a kernel if its launch is kept: it belongs to that step, however much later it ran."""

    def correlations(rows: Ints) -> list[int]:
        return correlation_ids(events, builder.arguments, rows)

    launches, device = kinds == Kind.LAUNCH, kinds == Kind.DEVICE
    if not launches.any():
        return
    launched = set(correlations(np.flatnonzero(launches & keep))) - {-1}
    keep[device] = [number in launched for number in correlations(np.flatnonzero(device))]
    kernels_on, end = rows_by(events.track, device), events.end
    for track, around in rows_by(events.track, kinds == Kind.DEVICE_SCOPE).items():
        if (kernels := kernels_on.get(track)) is not None:
            work = kernels[keep[kernels]]
            busy = Window(events.start[work], end[work])
            keep[around] = busy.overlaps(events.start[around], end[around])


def _keep_whole_flows(events: Events, on_device: Mask, keep: Mask) -> None:
    """Keep a flow only with both of its ends. Viewers report a flow with one end as an error."""
    for rows in rows_by(events.category, np.isin(events.phase, FLOWS)).values():
        link, begins = events.link[rows], events.phase[rows] == FLOWS[0]
        present = keep[rows] | (on_device[rows] & ~begins)
        whole = np.intersect1d(link[present & begins], link[present & ~begins])
        keep[rows] = present & np.isin(link, whole)
