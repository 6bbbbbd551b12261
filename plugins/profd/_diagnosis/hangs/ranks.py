"""What is known of one rank, and how far it has come in each group."""

from __future__ import annotations

import re
from collections.abc import Iterable
from enum import Enum, auto
from math import inf

from profd._diagnosis import devices
from profd._diagnosis.hangs.frames import describe_stack, may_wait_for_ranks
from profd.model import Gauge
from profd.model._checks import MAX_RANKS
from profd.model._collectives import Collective, Collectives
from profd.model._watching import Frame

GroupKey = tuple[str, str]
"""A backend and a group's name. Each backend of a group counts its own collectives."""

# The values of `Rank.condition`. The first two are also those of a snapshot's JSON.
GIL_HELD, STOPPED, DEAD, ABORTED, MISSING = "gil", "stopped", "dead", "aborted", "missing"
LEFT = "left"
"""Its program has ended without an error."""

_MIN_WAIT_S = 1.0
_RUN = re.compile(r"([0-9]{1,9}):([0-9]{1,9}):([1-9][0-9]{0,8})")


class Progress(Enum):
    ABSENT = auto()
    PENDING = auto()
    FINISHED = auto()


class Rank:
    def __init__(
        self,
        number: int,
        record: Collectives | None = None,
        frames: tuple[Frame, ...] = (),
        condition: str = "",
        detail: str = "",
        *,
        step: int | None = None,
        is_stepping: bool = False,
        has_ended: bool = False,
        lost_its_peers: bool = False,
        gauges: Iterable[Gauge] = (),
        has_left: bool = False,
        last_call: Collective | None = None,
    ) -> None:
        """`frames` are the training thread's. `detail` says how it died, or why it is missing."""
        self.number = number
        self.frames = frames
        self.condition = condition
        self.detail = detail
        self.step = step
        self.is_stepping = is_stepping
        """Whether it has kept its usual pace, or had until it ended."""
        self.has_ended = has_ended
        self.lost_its_peers = lost_its_peers
        self.has_left = has_left
        """It has exited without an error."""
        self.last_call = last_call
        """Of a rank that has ended: that of its `Death`."""
        self.device_faults = devices.faults(devices.readings(gauges))
        backlog = record and record.backlog
        self.backlog = backlog if backlog and backlog.waited_s >= _MIN_WAIT_S else None
        self.is_moving = record is not None and record.moving
        self.is_read = record is not None and not (record.moving or record.problem)
        self.record = record if record is not None and self.is_read else Collectives()
        self.calls: dict[GroupKey, list[Collective]] = {}
        for call in self.record.calls:
            self.calls.setdefault(key_of(call), []).append(call)
        self.blocked_in = next(filter(self.is_overdue, self.record.calls), None)
        """Its oldest unfinished call. On a device, all later ones queue behind that."""

    @property
    def where(self) -> str:
        return describe_stack(self.frames)

    @property
    def is_silent(self) -> bool:
        return self.condition in (GIL_HELD, STOPPED)

    @property
    def is_waiting(self) -> bool:
        """For other ranks, as far as its stack, its device or its end shows."""
        if self.lost_its_peers or self.backlog:  # on NCCL, it waits wherever it next needs a result
            return True
        return not self.is_silent and may_wait_for_ranks(self.frames)

    @property
    def is_held_before_its_call(self) -> bool:
        """Whether its device does not get through work that no unfinished collective precedes."""
        unfinished = (call.time for call in self.record.calls if not call.finished)
        return self.backlog is not None and self.backlog.time < min(unfinished, default=inf)

    @property
    def is_unknown(self) -> bool:
        """Whether nothing tells if this rank waits for others, or they for it."""
        if self.is_read or self.is_moving or self.condition not in ("", MISSING):
            return False
        return not self.frames or may_wait_for_ranks(self.frames)

    def is_overdue(self, call: Collective) -> bool:
        return not call.finished and (not self.record.time or self.waited_s(call) >= _MIN_WAIT_S)

    def waited_s(self, call: Collective) -> float:
        return max(self.record.time - call.time, 0)

    def progress(self, other: Collective, newest: int) -> tuple[Progress, Collective | None]:
        """Its part in another rank's collective. `newest` is the group's highest sequence."""
        calls, wanted = self.calls.get(key_of(other), []), other.sequence
        collectives = [call for call in calls if not call.point_to_point]
        if same := [call for call in collectives if call.sequence == wanted]:
            return Progress.FINISHED if same[-1].finished else Progress.PENDING, same[-1]
        if calls and calls[-1].sequence >= wanted:
            waits = any(not call.finished and call.sequence < wanted for call in calls)
            return Progress.PENDING if waits else Progress.FINISHED, None
        # A dump of active calls alone still counts the finished ones, but by this rank's own
        # number for the group. That is usually the other rank's too.
        is_filtered = other.backend != "gloo" and not any(c.finished for c in self.record.calls)
        counts = (c.finished for c in self.record.counts if c.group_id == other.group_id)
        has_finished = is_filtered and not calls and wanted <= next(counts, -1) <= newest
        return Progress.FINISHED if has_finished else Progress.ABSENT, None


def key_of(call: Collective) -> GroupKey:
    return call.backend, call.group


def parse_runs(text: str) -> set[int]:
    """The ranks of a `GroupRanks`."""
    ranks: set[int] = set()
    for first, last, stride in _RUN.findall(text):
        if len(ranks) < MAX_RANKS:
            ranks.update(range(int(first), min(int(last) + 1, MAX_RANKS), int(stride)))
    return ranks
