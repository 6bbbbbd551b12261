"""Reads a stored capture back, so that the daemon reports success only for a readable one."""

from __future__ import annotations

from itertools import islice
from os import PathLike
from pathlib import Path

import numpy as np
from msgspec import Struct

from profd.model.readback import CheckedTarget
from profd.model.summary import Summary
from profd.trace._analysis.device.unseen import unseen_devices
from profd.trace._analysis.ranks import step_details
from profd.trace._clocks import Clocks
from profd.trace._findings.failures import Failures
from profd.trace._model import Kind, Trace, printable
from profd.trace._queries import event_counts
from profd.trace._readers.capture.folder import read_capture
from profd.trace._summary import analyse

_MAX_OPEN = 50
_MAX_NAME = 200


class Checked(Struct, frozen=True, kw_only=True):
    """`targets` is in the manifest's order. `summary` is None if none of them could be read."""

    targets: tuple[CheckedTarget, ...]
    summary: Summary | None


def check(folder: str | PathLike[str]) -> Checked:
    """Read and summarise a capture. Only a bad manifest raises TraceError."""
    trace, results = read_capture(Path(folder), Clocks(), for_summary=True)
    steps = np.bincount(trace.event_ranks[trace.kinds == Kind.STEP], minlength=len(trace.ranks))
    events = event_counts(trace)
    failures, everyone = Failures(), range(len(trace.ranks))
    bare = failures.attempt("which steps have operators", lambda: step_details(trace)[0], None)
    missing: dict[int, str] = failures.attempt(
        "which devices it lacks", lambda: _missing_devices(trace), {}
    )
    unfinished: dict[int, tuple[str, ...]] = failures.attempt(
        "the open operators", lambda: {at: _open_operators(trace, at) for at in everyone}, {}
    )
    summary = analyse(trace, failures=failures)[0] if trace.ranks else None
    targets = tuple(
        CheckedTarget(
            events=0 if result.rank is None else int(events[result.rank]),
            steps=0 if result.rank is None else int(steps[result.rank]),
            problem=printable(result.problem),
            warnings=tuple(map(printable, (*result.warnings, *failures.warnings))),
            cut_short=result.cut_short,
            overwritten=result.overwritten,
            operator_steps=None
            if result.rank is None or bare is None
            else int(steps[result.rank]) - len(bare.get(result.rank, ())),
            open_operators=() if result.rank is None else unfinished.get(result.rank, ()),
            missing_device="" if result.rank is None else missing.get(result.rank, ""),
        )
        for result in results
    )
    return Checked(targets=targets, summary=summary)


def _missing_devices(trace: Trace) -> dict[int, str]:
    found = enumerate(unseen_devices(trace))
    return {at: printable(device.runtime) for at, device in found if device and device.requested}


def _open_operators(trace: Trace, rank: int) -> tuple[str, ...]:
    """Those of the training thread come first, and each thread's outermost first."""
    events, own = trace.events, trace.event_ranks == rank
    if not len(steps := np.flatnonzero(own & (trace.kinds == Kind.STEP))):
        return ()
    ends = events.end
    last = steps[np.argmax(ends[steps])]
    rows = np.flatnonzero(own & (trace.kinds == Kind.HOST) & (ends >= ends[last]))
    rows = rows[np.lexsort((rows, events.start[rows], events.track[rows] != events.track[last]))]
    unfinished = (row for row in rows.tolist() if trace.args(row).get("finished") is False)
    names = (trace.names[events.name[row]] for row in islice(unfinished, _MAX_OPEN))
    return tuple(printable(name[:_MAX_NAME]) for name in names)
