"""One run's history, as an SQLite database. docs/dev/formats.md gives the format.

Each run has a file of its own, so that it has one writer even where hosts share a store. Every
function blocks, and raises `OSError` or `Damaged`.
"""

from __future__ import annotations

import errno
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from profd._diagnosis.history.buckets import aged
from profd.daemon._store import files
from profd.model import Bucket, Gauge, Step
from profd.model._history import LineTime

T = TypeVar("T")

FORMAT = 1
_NUMBERS = Bucket.__struct_fields__[: Bucket.__struct_fields__.index("lines")]
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE about (name TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE places (id INTEGER PRIMARY KEY, place TEXT NOT NULL, state TEXT NOT NULL);
CREATE TABLE buckets (
  start REAL NOT NULL, seconds REAL NOT NULL, step INTEGER PRIMARY KEY, steps INTEGER NOT NULL,
  typical_ms REAL NOT NULL, long_steps INTEGER NOT NULL, longest_ms REAL NOT NULL,
  input_s REAL NOT NULL, core_wait_s REAL, captured_s REAL NOT NULL, samples INTEGER NOT NULL,
  lines TEXT NOT NULL, gauges TEXT NOT NULL, width_s REAL NOT NULL
);
CREATE INDEX buckets_by_end ON buckets (start + seconds);
CREATE INDEX buckets_by_width ON buckets (width_s, start);
CREATE TABLE last_steps (step INTEGER PRIMARY KEY, duration_ms REAL NOT NULL);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
WIDTHS_S = ((300, 15), (3600, 120), (86400, 900), (30 * 86400, 7200))
"""Buckets of this age are joined to this width."""
_LINES = msgspec.json.Decoder(list[tuple[int, int]])
_GAUGES = msgspec.json.Decoder(dict[str, float])
_UNUSABLE = ("malformed", "not a database", "no such")


class Newer(files.Damaged):
    """Only a later release can read it."""


class RunFile:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._places: dict[int, tuple[str, str]] = {}

    def get(self, name: str, kind: type[T]) -> T | None:
        row = self._database.execute("SELECT json FROM about WHERE name = ?", (name,)).fetchone()
        return row and files.decode(str(row[0]).encode(), kind)

    def put(self, name: str, value: object) -> None:
        text = msgspec.json.encode(value).decode()
        self._database.execute("REPLACE INTO about VALUES (?, ?)", (name, text))

    def buckets(self, since: float, until: float, with_lines: bool) -> list[Bucket]:
        return self._read("start + seconds > ? AND start < ?", (since, until), with_lines)

    def add(self, buckets: Sequence[Bucket], width_s: float = 0) -> None:
        ids = {place: number for number, place in self._known_places().items()}
        for bucket in buckets:
            for key in {(line.where, line.state) for line in bucket.lines} - ids.keys():
                ids[key] = len(ids)
                self._places[ids[key]] = key
                self._database.execute("INSERT INTO places VALUES (?, ?, ?)", (ids[key], *key))
            lines = [(ids[e.where, e.state], round(e.seconds * 1e6)) for e in bucket.lines]
            gauges = {gauge.name: gauge.value for gauge in bucket.gauges}
            texts = (msgspec.json.encode(each).decode() for each in (lines, gauges))
            row = (*(getattr(bucket, name) for name in _NUMBERS), *texts, width_s)
            self._database.execute(f"REPLACE INTO buckets VALUES ({','.join('?' * len(row))})", row)

    def age(self, now: float) -> None:
        narrower = 0
        for age_s, width_s in WIDTHS_S:
            until = (now - age_s) // width_s * width_s
            test = "width_s = ? AND start < ?", (narrower, until)
            if old := self._read(*test, with_lines=True):
                self._database.execute(f"DELETE FROM buckets WHERE {test[0]}", test[1])
                self.add(aged(old, width_s), width_s)
            narrower = width_s

    def forget_older_half(self) -> None:
        half = "SELECT step FROM buckets ORDER BY step LIMIT (SELECT count(*) / 2 FROM buckets)"
        self._database.execute(f"DELETE FROM buckets WHERE step IN ({half})")

    def last_steps(self) -> tuple[Step, ...]:
        rows = self._database.execute("SELECT * FROM last_steps ORDER BY step")
        return tuple(Step(step=int(step), duration_ms=float(ms)) for step, ms in rows)

    def put_last_steps(self, steps: Sequence[Step]) -> None:
        rows = ((each.step, each.duration_ms) for each in steps)
        self._database.executemany("REPLACE INTO last_steps VALUES (?, ?)", rows)

    def _known_places(self) -> dict[int, tuple[str, str]]:
        if not self._places:
            rows = self._database.execute("SELECT * FROM places")
            self._places = {number: (str(place), str(state)) for number, place, state in rows}
        return self._places

    def _read(self, test: str, values: tuple[Any, ...], with_lines: bool) -> list[Bucket]:
        columns = f"{', '.join(_NUMBERS)}, gauges, {'lines' if with_lines else repr('[]')}"
        rows = self._database.execute(f"SELECT {columns} FROM buckets WHERE {test}", values)
        found = []
        for *numbers, gauges, lines in rows.fetchall():
            places = self._known_places() if with_lines else {}
            fields = dict(zip(_NUMBERS, numbers, strict=True))
            fields["lines"] = [LineTime(*places[at], us / 1e6) for at, us in _LINES.decode(lines)]
            fields["gauges"] = [Gauge(name=n, value=v) for n, v in _GAUGES.decode(gauges).items()]
            found.append(bucket := msgspec.convert(fields, Bucket))
            if not (
                bucket.steps > 0 and bucket.step >= 0 and 0 < bucket.seconds < bucket.end < 9e9
            ):
                raise files.Damaged("a bucket is out of range")
        return sorted(found, key=lambda bucket: bucket.step)


@contextmanager
def opened(path: Path, to_write: bool = False) -> Iterator[RunFile]:
    """One transaction. Even a reader may have to roll back what a killed daemon has begun."""
    if not to_write or path.exists():
        files.open_regular(path).close()
    try:
        with closing(sqlite3.connect(path, timeout=1)) as database:
            version = database.execute("PRAGMA user_version").fetchone()[0]
            if version > FORMAT:
                raise Newer(f"it has format {version}, from a newer profd")
            if to_write and not version:
                database.executescript(_SCHEMA)
            with database:
                yield RunFile(database)
    except sqlite3.Error as error:
        if any(words in str(error) for words in _UNUSABLE):
            raise files.Damaged(str(error)) from None
        raise OSError(errno.EIO, str(error)) from None
    except (KeyError, TypeError, ValueError, msgspec.DecodeError) as error:
        raise files.Damaged(f"{type(error).__name__}: {str(error)[:300]}") from None
