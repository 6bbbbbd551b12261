"""The time of each activity so far, in bounded memory."""

from __future__ import annotations

from collections import Counter
from itertools import accumulate

from profd._diagnosis.frames import Frame
from profd._diagnosis.goodput import kinds
from profd.model import Activity

_UNDIVIDED = (kinds.TRAINING, kinds.INPUT, kinds.STARTUP)
"""These have one entry each. Other kinds have one for each function."""
_MAX_PLACES = 12
_MAX_ENTRIES = kinds.MAX_ACTIVITIES - 2 * len(kinds.KINDS)
"""The rest is kept for each kind's entry with no place."""
_MAX_TEXT = 200
_SLIGHT = 0.02
"""The briefest stretches are not counted while they make up only this share of an entry."""

_Key = tuple[str, tuple[str, ...]]


class _Entry:
    def __init__(self) -> None:
        self.ns = 0.0
        self.count_by_size: Counter[int] = Counter()
        self.ns_by_size: Counter[int] = Counter()
        """Of its stretches, by the power of two of their length."""
        self._open = 0, 0
        """How many stretches the latest step has had, and their time."""
        self.last_end = 0
        self.last_stretch = -1
        self.places: dict[Frame, float] = {}

    def add(self, ns: float, stretch: int, times: int) -> None:
        if stretch == self.last_stretch and self._open[0]:
            times, earlier = self._open
            self._count(times, earlier, -1)
        else:
            earlier = 0
        self.ns, self.last_stretch, self._open = self.ns + ns, stretch, (times, earlier + int(ns))
        self._count(*self._open, 1)

    def _count(self, times: int, ns: int, sign: int) -> None:
        size = (ns // max(times, 1)).bit_length()
        self.count_by_size[size] += sign * times
        self.ns_by_size[size] += sign * ns

    def stretches(self) -> int:
        """One stall does not become a periodic cost by a few hiccups in the same function."""
        sizes = sorted(self.ns_by_size)
        below = accumulate(self.ns_by_size[size] for size in sizes)
        counted = (size for size, ns in zip(sizes, below, strict=True) if ns >= _SLIGHT * self.ns)
        return sum(self.count_by_size[size] for size in counted)

    def add_place(self, place: Frame, ns: float) -> None:
        if place not in self.places and len(self.places) >= _MAX_PLACES:
            del self.places[min(self.places, key=self.places.__getitem__)]
        self.places[place] = self.places.get(place, 0) + ns

    def merge(self, other: _Entry) -> None:
        self.ns += other.ns
        self.count_by_size.update(other.count_by_size)
        self.ns_by_size.update(other.ns_by_size)
        self.last_end = max(self.last_end, other.last_end)
        if other.last_stretch > self.last_stretch:
            self.last_stretch, self._open = other.last_stretch, other._open
        for place, ns in other.places.items():
            self.add_place(place, ns)

    def where(self) -> str:
        if not self.places:
            return ""
        function, file, line = max(self.places, key=self.places.__getitem__)
        return f"{function[:_MAX_TEXT]} ({file[-_MAX_TEXT:]}:{line})"


class Ledger:
    def __init__(self) -> None:
        self._entries: dict[_Key, _Entry] = {}
        self._interruptions = 0

    def add(
        self, kind: str, place: Frame | None, ns: float, step: int, end: int, times: int = 1
    ) -> None:
        """What one entry gets in one step counts as one stretch, or as `times` of them."""
        if ns <= 0:
            return
        function = place[:2] if place and kind not in _UNDIVIDED else ()
        if (entry := self._entries.get((kind, function))) is None:
            self._make_room()
            entry = self._entries.setdefault((kind, function), _Entry())
        entry.add(ns, self._interruptions if kind == kinds.TRAINING else step, times)
        entry.last_end = max(entry.last_end, end)
        if place:
            entry.add_place(place, ns)

    def interrupt_training(self) -> None:
        self._interruptions += 1

    def copy(self) -> Ledger:
        copy = Ledger()
        copy._entries, copy._interruptions = self._renamed({}), self._interruptions
        return copy

    def activities(self, now: int, names: dict[str, str]) -> list[Activity]:
        """The longest first. `names` gives some kinds another name."""
        entries = sorted(self._renamed(names).items(), key=lambda item: -item[1].ns)
        return [
            Activity(
                kind=kind,
                seconds=entry.ns / 1e9,
                where=entry.where(),
                stretches=1 if kind == kinds.STARTUP else min(entry.stretches(), 2**62),
                last_end_s=max(now - entry.last_end, 0) / 1e9,
            )
            for (kind, _), entry in entries
        ]

    def _renamed(self, names: dict[str, str]) -> dict[_Key, _Entry]:
        renamed: dict[_Key, _Entry] = {}
        for (old, function), entry in self._entries.items():
            kind = names.get(old, old)
            key = (kind, () if kind in _UNDIVIDED else function)
            renamed.setdefault(key, _Entry()).merge(entry)
        return renamed

    def _make_room(self) -> None:
        """The shortest entry loses its place, and its kind keeps the time."""
        placed = [key for key in self._entries if key[1]]
        if len(placed) >= _MAX_ENTRIES:
            key = min(placed, key=lambda key: self._entries[key].ns)
            entry = self._entries.pop(key)
            entry.places.clear()
            self._entries.setdefault((key[0], ()), _Entry()).merge(entry)
