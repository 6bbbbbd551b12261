"""Leaves out an object that cannot be read, so that it does not fail the whole look."""

from __future__ import annotations

from profd.agent._memory.objects import type_name

_MAX_NAMED = 5
_MAX_NAME = 100

skipped: set[str] = set()
"""The types of the objects that this look has left out. A process has one look at a time."""


class Skippable:
    """A block that reads one object. Not for the main thread, where a signal handler may raise."""

    __slots__ = ("_value",)

    def __init__(self, value: object) -> None:
        self._value = value

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        if kind is None or not issubclass(kind, Exception):
            return False
        skip(self._value)
        return True


def skip(value: object) -> None:
    if len(skipped) < _MAX_NAMED:
        skipped.add(type_name(value)[:_MAX_NAME])
