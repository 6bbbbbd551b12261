"""Where a process's wall time has gone."""

from __future__ import annotations

from msgspec import Struct

from profd.model._records import Process


class Activity(Struct, frozen=True, kw_only=True):
    """The time that a process has spent on one kind of work, in one place."""

    kind: str
    seconds: float
    where: str = ""
    stretches: int = 0
    last_end_s: float = 0.0


class ProcessGoodput(Struct, frozen=True, kw_only=True):
    """The activities add up to `wall_s`. If there are none, `note` says why."""

    process: Process
    wall_s: float = 0.0
    activities: tuple[Activity, ...] = ()
    note: str = ""
    ended: float | None = None
