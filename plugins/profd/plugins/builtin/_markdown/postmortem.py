"""Why a job ended."""

from __future__ import annotations

import socket
from collections.abc import Iterator

from profd._diagnosis.deaths.diagnosis import DeathDiagnosis
from profd._diagnosis.deaths.order import describe_end
from profd._diagnosis.hangs.frames import abridged
from profd.model import Death
from profd.model._postmortems import CLEAN
from profd.model._text import duration, plural, size
from profd.plugins.builtin._markdown.document import Document, text

_FRAMES, _OTHERS = 8, 5


def of_postmortem(diagnosis: DeathDiagnosis) -> Document:
    first = diagnosis.processes[0]
    document = Document("Why the job ended", quotes_source=first.host == socket.gethostname())
    add_death(document, diagnosis)
    commands = (each.command for each in diagnosis.processes if each.command)
    document.job(list(commands)[:1], [first.versions], *_settings(first))
    return document


def add_death(document: Document, diagnosis: DeathDiagnosis) -> None:
    first, *others = diagnosis.processes
    document.say(diagnosis.finding)
    if first.where_age_s is not None and first.where:
        document.say(f"It was last seen here, {duration(first.where_age_s * 1e3)} before the end.")
    document.place(first.where, first.started)
    document.block(map(str, abridged(first.frames, _FRAMES)))
    ends = (f"{each.label} {describe_end(each)}" for each in others if each.cause != CLEAN)
    shown = list(ends)[:_OTHERS] if diagnosis.id else []
    document.items(map(text, (*shown, *first.notes, *diagnosis.notes)))


def _settings(death: Death) -> Iterator[str]:
    if death.world_size:
        yield plural(death.world_size, "rank")
    if death.memory:
        limit = f", of {size(death.memory_limit_bytes)}" if death.memory_limit_bytes else ""
        yield f"Memory at the end: {size(death.memory[-1].bytes)}{limit}"
