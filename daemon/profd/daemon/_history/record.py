"""One run's history as it grows: what is in its file, and what has yet to get there.

Every method blocks, and only the history's thread calls them.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from math import inf

import structlog
from msgspec.structs import replace

from profd._diagnosis.history.buckets import aged
from profd._diagnosis.history.changes import Changes, advance
from profd.daemon._store import files, run_file
from profd.daemon._store.runs import RunStore
from profd.model import Bucket, PaceChange, ProcessGoodput, Run, Step
from profd.model._history import Gap

SAVE_EVERY_S = 25.0
_MAX_UNSAVED = 400
_MAX_GAPS = 100
_UNWATCHED = (
    "No daemon was following it. What there is comes from the agent's own log, with no gauges."
)

log = structlog.get_logger()


class Record:
    def __init__(self, run: Run, store: RunStore) -> None:
        """It goes on from what an earlier daemon has stored."""
        self.run = run
        self.goodput: ProcessGoodput | None = None
        self.last_steps: Sequence[Step] = ()
        self.problem = ""
        """Why the last attempt to save has failed."""
        self._store, self._path = store, store.path(run.id)
        self._unsaved: list[Bucket] = []
        self._settled, self._saved_at = 0, -inf
        with suppress(OSError, files.Damaged), run_file.opened(self._path) as file:
            if (stored := file.get("run", Run)) is not None:
                gap = Gap(start=stored.seen, end=run.seen, reason=_UNWATCHED)
                self.run = replace(stored, gaps=(*stored.gaps, gap)[-_MAX_GAPS:], ended=None)
                self._settled = file.get("settled", int) or 0

    def add(self, buckets: Sequence[Bucket], seen: float) -> list[PaceChange]:
        """Returns the new changes. An agent that has reconnected sends its whole log again."""
        run = self.run
        fresh = [each for each in buckets if each.step + each.steps > run.steps]
        self.run = replace(run, seen=seen)
        if not fresh:
            return []
        if (first := fresh[0]).step < run.steps:
            fresh[0] = _rest_of(first, run)
        began, last = run.first_step_at or first.start, fresh[-1]
        steps = last.step + last.steps
        self._unsaved += fresh
        changes = advance(Changes(run.changes, self._settled), fresh, self._with_lines, began)
        self._settled = changes.settled
        self.run = replace(
            self.run,
            steps=steps,
            first_step_at=began,
            last_step_at=last.end,
            step_ms=1e3 * max(last.end - began, 0) / max(steps - 1, 1),
            changes=changes.found,
        )
        known = {each.step for each in run.changes}
        return [each for each in changes.found if each.step not in known]

    def amend(self, change: PaceChange) -> None:
        changes = (change if each.step == change.step else each for each in self.run.changes)
        self.run = replace(self.run, changes=tuple(changes))

    def buckets(self, since: float, until: float, with_lines: bool) -> list[Bucket]:
        saved = []
        with suppress(OSError, files.Damaged), run_file.opened(self._path) as file:
            saved = file.buckets(since, until, with_lines)
        unsaved = [each for each in self._unsaved if each.end > since and each.start < until]
        return saved + (unsaved if with_lines else [replace(e, lines=()) for e in unsaved])

    def save(self, at_once: bool = False) -> bool:
        """Returns whether it has written. On a full disk it keeps all, ever more coarsely."""
        if not self.run.steps or not (at_once or time.monotonic() - self._saved_at >= SAVE_EVERY_S):
            return False
        self._saved_at = time.monotonic()
        try:
            self._write()
        except (OSError, files.Damaged) as error:
            if not self.problem:
                log.error("store.unwritable", run=self.run.id, error=str(error))
            self.problem = getattr(error, "strerror", None) or str(error)
            if type(error) is files.Damaged:  # what is to come need not be lost with it
                with suppress(OSError):
                    self._store.remove(self.run.id)
            if len(self._unsaved) > _MAX_UNSAVED:
                old, recent = (
                    self._unsaved[: -_MAX_UNSAVED // 2],
                    self._unsaved[-_MAX_UNSAVED // 2 :],
                )
                self._unsaved = aged(old, 4 * sum(b.seconds for b in old) / _MAX_UNSAVED) + recent
            return False
        self._unsaved, self.problem = [], ""
        return True

    def _write(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with run_file.opened(self._path, to_write=True) as file:
            file.put("run", self.run)
            file.put("settled", self._settled)
            file.put("goodput", self.goodput)
            file.add(self._unsaved)
            file.put_last_steps(self.last_steps)
            file.age(self.run.last_step_at)

    def _with_lines(self, since: float) -> list[Bucket]:
        return self.buckets(since, inf, with_lines=True)


def _rest_of(bucket: Bucket, run: Run) -> Bucket:
    """The part of it that comes after the run's last step."""
    steps = bucket.step + bucket.steps - run.steps
    seconds = bucket.end - run.last_step_at
    share = seconds / bucket.seconds if 0 < seconds < bucket.seconds else steps / bucket.steps
    return replace(
        bucket,
        start=bucket.end - share * bucket.seconds,
        seconds=share * bucket.seconds,
        step=run.steps,
        steps=steps,
        input_s=share * bucket.input_s,
        lines=tuple(replace(line, seconds=share * line.seconds) for line in bucket.lines),
    )
