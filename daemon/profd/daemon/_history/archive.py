"""All runs, stored and live, and the questions that are asked of them.

Every method blocks, and only the history's thread calls them.
"""

from __future__ import annotations

import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from math import inf

from msgspec.structs import replace

from profd import host
from profd._diagnosis.history.buckets import regroup
from profd._diagnosis.history.jobs import joined
from profd.daemon._history.record import Record
from profd.daemon._store import files, run_file
from profd.daemon._store.incidents import matches
from profd.daemon._store.runs import RunStore
from profd.model import Bucket, PaceChange, ProcessGoodput, ProcessSteps, Run, Selector, Step
from profd.model._history import RUN_PREFIX, Gap

_MAX_ENDED_UNSAVED = 256
_PRUNE_EVERY_S = 5.0
_SILENT_S = 120.0
_ALL_BUCKETS, _FEWEST_BUCKETS = 4000, 48
_END_UNSEEN = "No daemon saw its end, so it may have run for longer than this shows."
_UNSAVED = "The store cannot be written ({}), so the daemon holds the newest part until it can."
_REMOVED = "Its older steps were removed, to keep the store within its limit, or were damaged."
_LOST = "The steps of this time were lost."
_UNREADABLE = "Its steps cannot be read from {}: {}."


class Archive:
    def __init__(self, store: RunStore) -> None:
        self.records: dict[str, Record] = {}
        """Those that are live, or that have yet to be saved."""
        self._store = store
        self._pruned_at = -inf

    def record_of(self, run: Run) -> Record:
        if run.id not in self.records:
            self.records[run.id] = Record(run, self._store)
        return self.records[run.id]

    def save(self, at_once: Sequence[Record] = ()) -> None:
        """Those that are due."""
        written = [each for each in self.records.values() if each.save(each in at_once)]
        for record in self.records.values():
            if time.time() - record.run.seen > _SILENT_S:  # it may have lost its agent, as by exec
                record.run = _as_of_now(record.run)
        ended = [each for each in self.records.values() if each.run.ended is not None]
        for at, record in enumerate(reversed(ended)):
            if not record.problem or at >= _MAX_ENDED_UNSAVED:
                del self.records[record.run.id]
        if written and (at_once or time.monotonic() - self._pruned_at >= _PRUNE_EVERY_S):
            self._pruned_at = time.monotonic()
            self._store.prune(self.records)

    def runs(self, selector: Selector) -> list[Run]:
        """Without their buckets. A pid that has been used again stands for its newest run."""
        known = {run_id: _as_of_now(run) for run_id, run in self._store.runs().items()}
        for run_id, record in self.records.items():
            note = record.problem and _UNSAVED.format(record.problem)
            known[run_id] = replace(record.run, note=note or record.run.note)
        found = [
            run for run in joined(r for r in known.values() if r.steps) if selects(selector, run)
        ]
        newest = {run.pid: run for run in sorted(found, key=lambda run: run.started)}
        return [run for run in found if run.pid not in selector.pids or newest[run.pid] is run]

    def culprit(self, run: Run, change: PaceChange) -> int | None:
        """The rank that the others of its job wait for since that change, if there is one."""
        job = self.runs(Selector(jobs=(run.job or run.id,)))
        own = (each for other in job if other.id == run.id for each in other.changes)
        return next((each.rank for each in own if each.step == change.step), None)

    def history(
        self, selector: Selector, since: float, until: float, count: int, with_lines: bool
    ) -> list[Run]:
        runs = [r for r in self.runs(selector) if r.started < until and (r.ended or inf) > since]
        count = count and min(count, max(_ALL_BUCKETS // max(len(runs), 1), _FEWEST_BUCKETS))
        found = []
        for run in runs:
            gaps = list(run.gaps)
            if count:
                try:
                    buckets = self._buckets(run, since, until, with_lines)
                except (OSError, files.Damaged) as error:
                    buckets = []
                    run = replace(run, note=_UNREADABLE.format(self._store.path(run.id), error))
                gaps += _missing(run, buckets, since)
                run = replace(run, buckets=tuple(regroup(buckets, count)))
            gaps = sorted((g for g in gaps if g.end > since and g.start < until), key=_start)
            changes = tuple(c for c in run.changes if c.until > since and c.at < until)
            found.append(replace(run, changes=changes, gaps=tuple(gaps)))
        return found

    def last_figures(self, selector: Selector) -> list[tuple[ProcessGoodput, ProcessSteps]]:
        """Of the ranks of the latest attempt that has ended."""
        runs = [run for run in self.runs(selector) if run.ended is not None]
        latest = max(runs, key=lambda run: run.started, default=None)
        found: list[tuple[ProcessGoodput, ProcessSteps]] = []
        for run in runs:
            if latest and (run.story, run.attempt) == (latest.story, latest.attempt):
                with suppress(OSError, files.Damaged):
                    found += self._last_figures(run)
        return found

    def _last_figures(self, run: Run) -> Iterator[tuple[ProcessGoodput, ProcessSteps]]:
        steps: Sequence[Step]
        if record := self.records.get(run.id):
            goodput, steps = record.goodput, record.last_steps
        else:
            with run_file.opened(self._store.path(run.id)) as file:
                goodput, steps = file.get("goodput", ProcessGoodput), file.last_steps()
        if goodput is not None:
            process = replace(goodput.process, step=run.steps, stale=False, since_step_s=None)
            note = f"{goodput.note} {run.note}".strip()
            yield (
                replace(goodput, process=process, ended=run.ended, note=note),
                ProcessSteps(process=process, steps=tuple(steps), ended=run.ended),
            )

    def _buckets(self, run: Run, since: float, until: float, with_lines: bool) -> list[Bucket]:
        if record := self.records.get(run.id):
            return record.buckets(since, until, with_lines)
        with run_file.opened(self._store.path(run.id)) as file:
            return file.buckets(since, until, with_lines)


def selects(selector: Selector, run: Run) -> bool:
    if any(name.startswith(RUN_PREFIX) and run.id.startswith(name) for name in selector.jobs):
        selector = replace(selector, jobs=())
    return matches(selector, run)


def _as_of_now(run: Run) -> Run:
    """For one that this daemon does not follow. Another may, if they share the store."""
    if run.ended is not None:
        return run
    if run.host == socket.gethostname():
        started = time.time() - host.age(host.start_time(run.pid) or inf)
        is_live = abs(started - run.started) < _SILENT_S
    else:
        is_live = time.time() - run.seen < _SILENT_S
    return run if is_live else replace(run, ended=run.seen, note=_END_UNSEEN)


def _missing(run: Run, buckets: Sequence[Bucket], since: float) -> Iterator[Gap]:
    if buckets and buckets[0].start > max(run.first_step_at, since) + 1:
        yield Gap(start=run.first_step_at, end=buckets[0].start, reason=_REMOVED)
    for earlier, later in pairwise(buckets):
        if earlier.step + earlier.steps != later.step:
            yield Gap(start=earlier.end, end=later.start, reason=_LOST)


def _start(gap: Gap) -> float:
    return gap.start
