"""The time of each activity so far, in bounded memory."""

from __future__ import annotations

from profd._diagnosis.frames import Frame
from profd._diagnosis.goodput import kinds
from profd.model import Activity

_UNDIVIDED = (kinds.TRAINING, kinds.INPUT, kinds.STARTUP)
"""These have one entry each. Other kinds have one for each function."""
_MAX_PLACES = 12
_MAX_ENTRIES = kinds.MAX_ACTIVITIES - 2 * len(kinds.KINDS)
"""The rest is kept for each kind's entry with no place."""
_MAX_TEXT = 200

_Key = tuple[str, tuple[str, ...]]


class _Entry:
    def __init__(self) -> None:
        self.ns = 0.0
        self.stretches = 0
        self.last_end = 0
        self.last_stretch = -1
        self.places: dict[Frame, float] = {}

    def add_place(self, place: Frame, ns: float) -> None:
        if place not in self.places and len(self.places) >= _MAX_PLACES:
            del self.places[min(self.places, key=self.places.__getitem__)]
        self.places[place] = self.places.get(place, 0) + ns

    def merge(self, other: _Entry) -> None:
        self.ns += other.ns
        self.stretches += other.stretches
        self.last_end = max(self.last_end, other.last_end)
        self.last_stretch = max(self.last_stretch, other.last_stretch)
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
        stretch = self._interruptions if kind == kinds.TRAINING else step
        if stretch != entry.last_stretch:
            entry.stretches += times
        entry.ns += ns
        entry.last_stretch, entry.last_end = stretch, max(entry.last_end, end)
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
                stretches=1 if kind == kinds.STARTUP else min(entry.stretches, 2**62),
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
