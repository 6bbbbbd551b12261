"""Prepares what the page says of the job as a whole: its command, goodput, memory and end."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from profd._diagnosis.deaths.diagnosis import DeathDiagnosis
from profd._diagnosis.deaths.order import describe_end
from profd._diagnosis.hangs.frames import abridged
from profd.model import Death
from profd.trace import Trace, printable
from profd.trace._analysis.facts import MemoryCurve, read_facts
from profd.trace._analysis.memory import Change, memory_changes
from profd.trace._model import COMMAND_KEY, POSTMORTEM_KEY

_MAX_POINTS = 600
_MAX_FRAMES = 8
_YEAR_2001_NS = 10**18
_CURVES = {
    "own_bytes": "the process, without mapped files",
    "workers_bytes": "loader workers",
    "shared_bytes": "shared memory",
    "device_bytes": "the device",
}


def command(trace: Trace) -> str:
    given = (rank.metadata.get(COMMAND_KEY) for rank in trace.ranks)
    return printable(next((text for text in given if isinstance(text, str)), ""))


def unix_time(origin: int) -> float | None:
    """Some sources count from a boot, or from zero."""
    return origin / 1e9 if origin > _YEAR_2001_NS else None


def job_start(trace: Trace, origin: int) -> float | None:
    """The latest time at which the job can have started."""
    ages = (read_facts(rank.metadata).goodput.wall_s for rank in trace.ranks)
    end = int(trace.events.end.max(initial=origin))
    return (time := unix_time(origin)) and min(time, end / 1e9 - max(ages, default=0))


def histories(trace: Trace, origin: int) -> list[dict[str, Any]]:
    """For each rank: its goodput, its memory before the capture, and its tensors during it."""
    found = []
    for rank, changes in zip(trace.ranks, memory_changes(trace), strict=True):
        facts = read_facts(rank.metadata)
        found.append(
            {
                "goodput": msgspec.to_builtins(facts.goodput),
                "memory": _before_capture(facts.memory_curve),
                "tensors": [_allocated(device, own, origin) for device, own in changes.items()],
            }
        )
    return found


def _before_capture(curve: MemoryCurve) -> list[dict[str, Any]]:
    columns = {title: getattr(curve, field) for field, title in _CURVES.items()}
    return [
        {"name": title, "x": [-age for age in curve.age_s], "y": sizes}
        for title, sizes in columns.items()
        if len(sizes) == len(curve.age_s) > 1 and any(sizes)
    ]


def _allocated(device: str, changes: list[Change], origin: int) -> dict[str, Any]:
    """Of each stretch, the highest reading is kept, so that the peak is."""
    totals = np.array([max(change.total, 0) for change in changes], np.float64)
    parts = np.array_split(np.arange(len(changes)), min(len(changes), _MAX_POINTS))
    kept = [int(part[totals[part].argmax()]) for part in parts]
    times = [(changes[at].time - origin) / 1e3 for at in kept]
    return {"name": device, "x": times, "y": totals[kept].tolist()}


def diagnosis(trace: Trace) -> DeathDiagnosis | None:
    for rank in trace.ranks:
        with suppress(msgspec.ValidationError, UnicodeError):
            found = msgspec.convert(rank.metadata.get(POSTMORTEM_KEY), DeathDiagnosis)
            if found.processes:
                return found
    return None


def died_later(trace: Trace) -> bool:
    """The trace is of steps well before the death that it carries."""
    given = (rank.metadata.get(POSTMORTEM_KEY) for rank in trace.ranks)
    return any(isinstance(each, dict) and each.get("is_later") for each in given)


def postmortem(trace: Trace) -> dict[str, Any] | None:
    if (found := diagnosis(trace)) is None:
        return None
    processes = [*map(_death, found.processes)]
    # An exception's own text may have full stops in it.
    end = re.escape(processes[0]["end"].rstrip("."))
    first = re.match(rf"[^.]*{end}\.|.*?\.(?= |$)|.*", found.finding, re.DOTALL)
    headline = first[0] if first else ""
    shown = {"processes": processes, "headline": headline, "is_later": died_later(trace)}
    return {**msgspec.to_builtins(found), **shown}


def _death(death: Death) -> dict[str, Any]:
    end = "exited cleanly" if death.cause == "clean" else describe_end(death)
    stack = msgspec.to_builtins(abridged(death.frames, _MAX_FRAMES))
    return {**msgspec.to_builtins(death), "label": death.label, "end": end, "frames": stack}
