"""A job's changes of pace."""

from __future__ import annotations

import socket
import time
from collections.abc import Sequence

from profd._diagnosis.history.jobs import telling_ranks
from profd._diagnosis.history.wording import headline
from profd.model import Run
from profd.model._text import duration, plural, time_span, without_folders
from profd.plugins.builtin._markdown.document import Document, code, text

_CHANGES = 3
_DATE = "%Y-%m-%d %H:%M:%S %Z"


def of_history(runs: Sequence[Run]) -> Document:
    """One run, or the ranks and attempts of one job."""
    shown = telling_ranks(runs)
    last = shown[-1]
    document = Document("The job's pace", quotes_source=last.host == socket.gethostname())
    document.items(text(_attempt(run)) for run in shown[-_CHANGES:])
    changes = [(run, change) for run in shown for change in run.changes]
    if not changes:
        document.say("No lasting change in its pace was found.")
    elif len(changes) > _CHANGES:
        document.say(f"These are the last {_CHANGES} of {len(changes)} changes.")
    for run, change in changes[-_CHANGES:]:
        document.heading(headline(change).rstrip("."))
        document.say(
            f"Rank {change.rank} fell behind." * (change.rank is not None and change.is_slower),
            change.finding,
        )
        document.items(
            f"{duration(line.before_ms)} → {duration(line.after_ms)}: "
            + code(without_folders(line.where) or line.state)
            for line in change.lines
        )
        document.place(change.where, run.started)
        document.say(change.advice and f"Try: {change.advice}")
    document.say(last.note)
    ranks = [plural(last.world_size, "rank")] if last.world_size else []
    document.job([last.command], (run.versions for run in runs), *ranks)
    return document


def _attempt(run: Run) -> str:
    who = f"Attempt {run.attempt}" if run.attempt else "It"
    began = time.strftime(_DATE, time.localtime(run.started))
    lost = "" if run.lost_s is None else f" The restart lost {time_span(run.lost_s)}."
    gaps = f" Its history has {plural(len(run.gaps), 'gap')}." * bool(run.gaps)
    return (
        f"{who} began at {began}, and {'took' if run.ended else 'has taken'} "
        f"{plural(run.steps, 'step')} of {duration(run.step_ms)} on average.{lost}{gaps}"
    )
