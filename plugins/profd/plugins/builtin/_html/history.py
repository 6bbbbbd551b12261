"""Writes the page of a run's pace over time, for `profctl history`."""

from __future__ import annotations

import math
import socket
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from profd._diagnosis.frames import parse_place
from profd._diagnosis.history.jobs import SAME_MOMENT_S
from profd.agent._shared.protocol import DEVICE_IDLE, MEMORY
from profd.model import Bucket, PaceChange, Run
from profd.model._history import LineShift
from profd.model._text import duration, plural
from profd.plugins.builtin._html._series import longest_usual
from profd.plugins.builtin._saving import save_page
from profd.plugins.builtin._source import excerpt

_SCRIPTS = ("charts", "curves", "findings", "changes", "pace")
_Excerpt = Callable[[str, Run], dict[str, Any]]


class _Seen(NamedTuple):
    """A change, as one run has it."""

    run: Run
    change: PaceChange


def write_history(runs: Sequence[Run], path: Path) -> None:
    """`runs` are one run, or the ranks and attempts of one job.

    If it fails, it raises `Invalid` and changes no file.
    """
    save_page("history", _SCRIPTS, _data(runs), path)


def _data(runs: Sequence[Run]) -> dict[str, Any]:
    latest = max(runs, key=lambda run: run.started)
    ranks, attempts = {run.rank for run in runs}, {run.attempt for run in runs}
    about = [latest.job or latest.id]
    about.append(plural(len(ranks), "rank") if len(ranks) > 1 else latest.label)
    if len(attempts) > 1:
        about.append(plural(len(attempts), "attempt"))
    source = _source_reader()
    return {
        "title": f"History of {' · '.join(about)}",
        "command": latest.command,
        "notes": list(dict.fromkeys(run.note for run in runs if run.note)),
        "runs": [_curves(run) for run in runs if run.buckets],
        "usual_ms": _usual_ms(runs),
        "spans": sorted([*_gaps(runs), *_restarts(runs)], key=lambda span: span["start"]),
        "changes": [_change(group, len(ranks), source) for group in _across_ranks(runs)],
    }


def _curves(run: Run) -> dict[str, Any]:
    """Each list has an item for each bucket. None stands for what was not measured."""
    buckets = run.buckets
    has_loader = any(each.input_s for each in buckets)
    return {
        "label": run.label,
        "starts": [round(each.start, 3) for each in buckets],
        "ends": [round(each.end, 3) for each in buckets],
        "steps": [(each.step, each.step + each.steps - 1) for each in buckets],
        "follows": [False, *(a.step + a.steps == b.step for a, b in pairwise(buckets))],
        "step_ms": [round(each.step_ms, 4) for each in buckets],
        "memory": [_gauge(each, MEMORY) for each in buckets],
        "idle": [_gauge(each, DEVICE_IDLE) for each in buckets],
        "input": [_share(each.input_s, each) if has_loader else None for each in buckets],
        "core": [_share(each.core_wait_s, each) for each in buckets],
    }


def _gauge(bucket: Bucket, name: str) -> float | None:
    values = (gauge.value for gauge in bucket.gauges if gauge.name == name)
    return next((round(value, 4) for value in values if math.isfinite(value)), None)


def _share(seconds: float | None, bucket: Bucket) -> float | None:
    return None if seconds is None or not bucket.seconds else round(seconds / bucket.seconds, 4)


def _usual_ms(runs: Sequence[Run]) -> float:
    """What the axis must reach. A lasting pace counts, however small its part of the run is."""
    means = np.array([bucket.step_ms for run in runs for bucket in run.buckets] or [0.0])
    paces = [max(each.before_ms, each.after_ms) for run in runs for each in run.changes]
    highest = max(paces, default=0)
    # The buckets of that pace lie on both sides of their mean.
    return max(longest_usual(means), highest, float(means[means < 1.5 * highest].max(initial=0)))


def _gaps(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Those that overlap and have one reason are joined, since a host's ranks share its gaps."""
    spans: list[dict[str, Any]] = []
    for gap in sorted((gap for run in runs for gap in run.gaps), key=lambda g: (g.reason, g.start)):
        if spans and spans[-1]["text"] == gap.reason and gap.start <= spans[-1]["end"]:
            spans[-1]["end"] = max(spans[-1]["end"], gap.end)
        else:
            spans.append({"kind": "gap", "start": gap.start, "end": gap.end, "text": gap.reason})
    return spans


def _restarts(runs: Sequence[Run]) -> Iterator[dict[str, Any]]:
    firsts = {run.attempt: run for run in sorted(runs, key=lambda run: -run.first_step_at)}
    for run in firsts.values():
        if run.lost_s:
            end, text = run.first_step_at, f"Lost before attempt {run.attempt}."
            yield {"kind": "lost", "start": end - run.lost_s, "end": end, "text": text}


def _across_ranks(runs: Sequence[Run]) -> list[list[_Seen]]:
    """Ranks that wait for each other all have the same change. Oldest first."""
    groups: list[list[_Seen]] = []
    alike: dict[object, list[_Seen]] = defaultdict(list)
    everything = (_Seen(run, change) for run in runs for change in run.changes)
    for seen in sorted(everything, key=lambda seen: seen.change.at):
        key = seen.run.attempt, seen.change.is_slower, seen.change.where
        if not _belongs(seen, alike[key]):
            alike[key] = []
            groups.append(alike[key])
        alike[key].append(seen)
    return groups


def _belongs(seen: _Seen, group: Sequence[_Seen]) -> bool:
    if not group or any(each.run.id == seen.run.id for each in group):
        return False
    first = group[0].change
    return seen.change.at <= max(first.at, first.until) + SAME_MOMENT_S


def _change(group: Sequence[_Seen], ranks: int, source: _Excerpt) -> dict[str, Any]:
    run, change = max(group, key=_telling)
    whose = (
        [] if ranks == 1 else [f"shown for {run.label}", f"seen in {len(group)} of {ranks} ranks"]
    )
    if run.attempt:
        whose.append(f"attempt {run.attempt}")
    share = f" ({change.after_ms / change.before_ms - 1:+.0%})" if change.before_ms else ""
    return {
        "at": change.at,
        "step": change.step,
        "kind": change.kind,
        "is_slower": change.is_slower,
        "pace": f"{duration(change.before_ms)} → {duration(change.after_ms)} a step{share}",
        "cause": change.cause,
        "finding": change.finding,
        "advice": change.advice,
        "culprit": change.rank,
        "capture": change.capture_id,
        "whose": whose,
        "lines": [{**_line(line), "source": source(line.where, run)} for line in change.lines],
    }


def _telling(seen: _Seen) -> tuple[bool, bool, float]:
    """The rank that the others wait for has the lines that matter. This host has their source."""
    run, change = seen
    is_culprit = change.rank is not None and change.rank == run.rank
    return is_culprit, run.host == socket.gethostname(), abs(change.after_ms - change.before_ms)


def _line(line: LineShift) -> dict[str, Any]:
    shift = line.after_ms - line.before_ms
    return {
        "where": line.where,
        "state": line.state,
        "values": (line.before_ms, line.after_ms),
        "figures": (duration(line.before_ms), duration(line.after_ms)),
        "change": ("-" if shift < 0 else "+") + duration(abs(shift)),
        "is_better": shift < 0,
        "noise": duration(line.noise_ms) if line.noise_ms else None,
    }


def _source_reader() -> _Excerpt:
    """Changes that come and go name the same lines, and each excerpt parses a whole file."""
    cached = cache(excerpt)

    def source(where: str, run: Run) -> dict[str, Any]:
        if not (frame := parse_place(where)):
            return {}
        if run.host != socket.gethostname():
            return {"note": f"Its source is not shown: it ran on another host, {run.host}."}
        return cached(frame, run.started)

    return source
