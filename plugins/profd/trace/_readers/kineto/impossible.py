"""Leaves out the device's events whose times cannot be true. Tracers do write such events."""

from __future__ import annotations

import numpy as np

from profd.trace._model import Events, Ints, Kind, Mask, classify
from profd.trace._queries import rows_by
from profd.trace._readers.builder import Builder
from profd.trace._readers.stream import Warn

# Nothing is recorded before the profiler starts, but a device may lag far behind its host.
_EARLY_NS, _LATE_NS = 5 * 10**9, 3600 * 10**9
# Neighbours on a stream may overlap a little, as with programmatic dependent launch.
_MIN_OVERTAKEN = 3
_DEVICE_SYNCS = ("cudaDeviceSynchronize", "hipDeviceSynchronize")


def without_impossible(events: Events, builder: Builder, warn: Warn) -> Events:
    kinds = classify(events, builder.names.keys_in_order)
    if not (kinds == Kind.DEVICE).any():
        return events
    far = _far_from_the_host(events, kinds)
    overrun = _overruns(events, kinds, ~far, builder)
    for found, fault in (
        (far, "lie far from the rest of the trace"),
        (overrun, "last far longer than the events around them allow"),
    ):
        if found.any():
            name = builder.names.keys_in_order[events.name[found.argmax()]][:60]
            warn(f"device events that {fault} were left out: {found.sum():,}, such as {name}")
    return events.take(~(far | overrun)) if (far | overrun).any() else events


def _far_from_the_host(events: Events, kinds: np.ndarray) -> Mask:
    """As with a time of zero, from a record that was never completed."""
    host = np.isin(kinds, (Kind.HOST, Kind.STEP))
    starts = events.start[host if host.any() else kinds == Kind.DEVICE]
    first, last = (starts.min(), starts.max()) if host.any() else (int(np.median(starts)),) * 2
    far: Mask = (events.start < first - _LATE_NS) | (events.start > last + _LATE_NS)
    launches = (kinds == Kind.LAUNCH) & ~far
    if (host | launches).any():
        first = events.start[host | launches].min()
        far |= events.start < first - _EARLY_NS
    return far & np.isin(kinds, (Kind.DEVICE, Kind.DEVICE_SCOPE, Kind.LAUNCH))


def _overruns(events: Events, kinds: np.ndarray, sound: Mask, builder: Builder) -> Mask:
    """Kernels that outlast a step, while their stream has gone on or their device has drained."""
    host, end = np.isin(kinds, (Kind.HOST, Kind.STEP)), events.end
    if (kinds == Kind.STEP).any():
        longest = int(events.duration[kinds == Kind.STEP].max())
    else:
        longest = int(np.ptp(events.start[host if host.any() else sound & (kinds == Kind.DEVICE)]))
    kernels = sound & (events.category == builder.names.get("kernel", -1)) & (kinds == Kind.DEVICE)
    found = np.zeros(len(events), np.bool_)
    suspects = rows_by(events.track, kernels & (events.duration > longest))
    if not suspects:
        return found
    streams = rows_by(events.track, kernels)
    devices = {builder.tracks.keys_in_order[track][1] for track in streams}
    drains = np.isin(events.name, [builder.names.get(name, -1) for name in _DEVICE_SYNCS])
    drains &= sound & (len(devices) == 1)  # a call does not say which device it waits for
    for track, rows in suspects.items():
        start = events.start[rows]
        found[rows] = _next(end[streams[track]], start, _MIN_OVERTAKEN) < end[rows]
        found[rows] |= _next(end[drains], start, 1) < end[rows] - longest
    return found


def _next(times: Ints, after: Ints, count: int) -> Ints:
    """For each of `after`, the moment at which `count` more of these times have passed."""
    times = np.append(np.sort(times), np.iinfo(np.int64).max)
    at = np.searchsorted(times, after, "right") + count - 1
    found: Ints = times[np.minimum(at, len(times) - 1)]
    return found
