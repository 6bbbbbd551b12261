"""Questions about a trace's columns and metadata that readers, analyses and exporters share."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from profd.trace._model import FLOWS, METADATA, Events, Ints, Kind, Mask, Sample, Trace

_CORRELATION = re.compile(rb'"(?:correlation|connection_id)"\s*:\s*"?([0-9]{1,18})')


def correlation_ids(events: Events, arguments: bytearray, rows: Ints) -> list[int]:
    """For each row, the id that joins a launch to its kernels, or -1."""
    places = zip(events.args_at[rows].tolist(), events.args_size[rows].tolist(), strict=True)
    found = (_CORRELATION.search(arguments, at, at + size) for at, size in places)
    return [int(match[1]) if match else -1 for match in found]


def sample_times(samples: Sequence[Sample]) -> Ints:
    return np.array([sample.time for sample in samples], np.int64)


def event_counts(trace: Trace) -> Ints:
    """What each rank has recorded. Steps, flows and the names of threads do not count."""
    counted = (trace.kinds != Kind.STEP) & ~np.isin(trace.events.phase, (METADATA, *FLOWS))
    return np.bincount(trace.event_ranks[counted], minlength=len(trace.ranks))


def rows_by(column: NDArray[np.int32], chosen: Mask | None = None) -> dict[int, Ints]:
    """The chosen rows, in order, for each value of the column. It avoids a pass for each value."""
    rows = np.arange(len(column)) if chosen is None else np.flatnonzero(chosen)
    rows = rows[np.argsort(column[rows], kind="stable")]
    groups = np.split(rows, np.flatnonzero(np.diff(column[rows])) + 1)
    return {int(column[group[0]]): group for group in groups if len(group)}


def distributed_info(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Kineto's `distributedInfo`, which has `rank` and `world_size`. Empty if absent or invalid."""
    info = metadata.get("distributedInfo")
    return info if isinstance(info, dict) else {}
