"""What one rank's flight recorder of collectives holds."""

from __future__ import annotations

from msgspec import Struct


class Collective(Struct, frozen=True, kw_only=True, gc=False):
    """One call of a collective, a send or a receive."""

    group: str
    description: str = ""
    group_id: int = 0
    backend: str = ""
    sequence: int
    name: str
    point_to_point: bool = False
    peer: int | None = None
    started: bool = False
    finished: bool = False
    dtype: str = ""
    shape: str = ""
    elements: int = 0
    output_elements: int = 0
    time: float = 0.0
    where: str = ""
    site: int = 0
    outside_loop: bool = False
    callers: tuple[str, ...] = ()


class GroupRanks(Struct, frozen=True, kw_only=True, gc=False):
    name: str
    ranks: str = ""


class GroupCount(Struct, frozen=True, kw_only=True, gc=False):
    group_id: int
    finished: int = 0


class Backlog(Struct, frozen=True, kw_only=True):
    """The oldest work that a device does not get through."""

    step: int = 0
    time: float = 0.0
    waited_s: float = 0.0
    after: str = ""
    until: str = ""


class Collectives(Struct, frozen=True, kw_only=True):
    time: float = 0.0
    groups: tuple[GroupRanks, ...] = ()
    calls: tuple[Collective, ...] = ()
    counts: tuple[GroupCount, ...] = ()
    history: tuple[str, ...] = ()
    first_index: int = 0
    moving: bool = False
    problem: str = ""
    backlog: Backlog | None = None
