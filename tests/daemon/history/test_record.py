"""The files of runs, written from made-up buckets."""

import random
import sqlite3
from contextlib import closing
from math import inf

import pytest
from msgspec.structs import replace

from profd.daemon._history.archive import Archive
from profd.daemon._store import runs
from profd.daemon._store.store import Store
from profd.model import Run, Selector
from tests.support.histories import AUDIT, PYTHON, START, adding, series


def archive_in(folder, limit=1 << 30):
    return Archive(runs.RunStore(folder, limit))


def store(archive, number, buckets, ended=True, at_once=500):
    buckets = list(buckets)
    record = archive.record_of(Run(id=f"run-{number:08x}", started=START + number, seen=inf))
    for at in range(0, len(buckets), at_once):
        record.add(buckets[at : at + at_once], seen=4e9)
        archive.save([record])
    if ended:
        record.run = replace(record.run, ended=buckets[-1].end)
        archive.save([record])
    return record


def read(archive, count=2000):
    return archive.history(Selector(), 0, inf, count, with_lines=True)


def test_old_buckets_widen_and_keep_all_steps_and_lines(tmp_path):
    made = list(series(1, 5000, lines=adding((AUDIT, PYTHON), 0.5, 4000)))
    store(archive_in(tmp_path), 1, made)
    [run] = read(archive_in(tmp_path))
    assert len(run.buckets) < len(made) / 4 and run.buckets[0].seconds > 20 and not run.gaps
    assert sum(each.steps for each in run.buckets) == sum(each.steps for each in made)
    stored, given = (
        sum(line.seconds for each in side for line in each.lines if line.where == AUDIT)
        for side in (run.buckets, made)
    )
    assert stored == pytest.approx(given, rel=1e-4)
    assert [change.where for change in run.changes] == [AUDIT]


def test_ended_runs_go_first_and_a_live_one_says_what_it_has_lost(tmp_path):
    archive = archive_in(tmp_path, limit=2_000_000)
    for number in range(8):
        store(archive, number, series(number, 60))
    kept = [run.id for run in read(archive)]
    assert 1 < len(kept) < 8 and kept[-1] == "run-00000007"
    assert 0 < Store(tmp_path, 2_000_000).size() <= 200_000
    archive = archive_in(tmp_path, limit=700_000)
    store(archive, 9, series(9, 2000), ended=False, at_once=100)
    [run] = read(archive)
    assert runs.size(tmp_path) <= 70_000 and "removed" in run.gaps[0].reason


def test_a_damaged_or_newer_file_fails_no_answer(tmp_path):
    chance, archive = random.Random(5), archive_in(tmp_path)
    for number in range(2):
        store(archive, number, series(number, 60))
    path = tmp_path / "history/run-00000000.sqlite"
    whole = path.read_bytes()
    used = [at for at, byte in enumerate(whole) if byte]
    for _ in range(150):
        damaged = bytearray(whole[: chance.choice((len(whole), chance.randrange(len(whole))))])
        for at in chance.sample(used, 5):
            damaged[at : at + 1] = chance.randbytes(1)
        path.write_bytes(damaged)
        assert any(run.id == "run-00000001" and run.buckets for run in read(archive_in(tmp_path)))
    path.write_bytes(whole)
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 2")
    newer = path.read_bytes()
    assert [run.id for run in read(archive_in(tmp_path))] == ["run-00000001"]
    assert "newer profd" in store(archive_in(tmp_path), 0, series(0, 10)).problem
    assert path.read_bytes() == newer
