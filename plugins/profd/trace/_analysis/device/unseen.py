"""Finds the ranks that use a device of which the trace shows no work, or only its copies."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct

from profd.trace._analysis.device import kernels
from profd.trace._analysis.intervals import Intervals
from profd.trace._analysis.phases import StepBounds
from profd.trace._analysis.roles import COPY_CATEGORIES
from profd.trace._analysis.thresholds import MOST
from profd.trace._model import DEVICE_KEY, Kind, Trace


class UnseenDevice(NamedTuple):
    runtime: str
    """As the agent names it, such as "cuda". Empty if only launch calls show the device."""
    requested: bool
    """Whether the profiler was asked to record the device."""


class TimedByEvents(NamedTuple):
    """What the agent's events say of such a device, within the steps."""

    busy: Intervals
    idle: Intervals


class _Edges(Struct):
    known_us: list[Annotated[int, Meta(ge=-(10**13), le=10**13)]]
    idle_us: list[Annotated[int, Meta(ge=-(10**13), le=10**13)]]


def timed_by_events(trace: Trace, index: int, steps: StepBounds) -> TimedByEvents | None:
    """None unless they cover most of the steps."""
    try:
        noted = msgspec.convert(trace.ranks[index].metadata.get(DEVICE_KEY), _Edges)
    except msgspec.ValidationError:
        return None
    origin = min((step.start for step in trace.steps if step.rank == index), default=0)
    edges = (origin + 1000 * np.array(e, np.int64) for e in (noted.known_us, noted.idle_us))
    known, idle = (Intervals.of(each[:-1:2], each[1::2]) for each in edges)
    window = Intervals.of(*steps)
    known &= window
    return TimedByEvents(known - idle, known & idle) if known.total > MOST * window.total else None


def unseen_devices(trace: Trace) -> list[UnseenDevice | None]:
    """For each rank, the device that it uses and that the trace does not show, if there is one."""
    shown = set(np.unique(trace.event_ranks[trace.kinds == Kind.DEVICE]).tolist())
    calls = np.flatnonzero(trace.kinds == Kind.LAUNCH)
    names = trace.events.name[calls]
    launches = [at for at in np.unique(names).tolist() if kernels.LAUNCH.search(trace.names[at])]
    launching = set(np.unique(trace.event_ranks[calls[np.isin(names, launches)]]).tolist())
    work = np.flatnonzero(trace.kinds == Kind.DEVICE)
    categories = trace.events.category[work]
    copies = [at for at in np.unique(categories).tolist() if trace.names[at] in COPY_CATEGORIES]
    shown -= launching - set(trace.event_ranks[work[~np.isin(categories, copies)]].tolist())
    return [
        None
        if index in shown
        else _noted(rank.metadata) or (UnseenDevice("", True) if index in launching else None)
        for index, rank in enumerate(trace.ranks)
    ]


def _noted(metadata: Mapping[str, Any]) -> UnseenDevice | None:
    """The device that the agent noted."""
    if isinstance(note := metadata.get(DEVICE_KEY), dict):
        return UnseenDevice(str(note.get("runtime", "")), note.get("requested") is not False)
    return None
