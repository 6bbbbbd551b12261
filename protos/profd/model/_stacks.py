"""What one process is doing now."""

from __future__ import annotations

from msgspec import Struct

from profd.model._collectives import Collectives
from profd.model._postmortems import Death
from profd.model._records import Process
from profd.model._watching import Thread


class ProcessStacks(Struct, frozen=True, kw_only=True):
    process: Process
    threads: tuple[Thread, ...] = ()
    collectives: Collectives | None = None
    ending: Death | None = None
    gone: tuple[Thread, ...] = ()
    children: tuple[ProcessStacks, ...] = ()
    busy_cores: float = 0.0
    unread: str = ""
