"""A diff names the source lines whose time has changed."""

import os
import time

import pytest

from profd.cli._render.diff import print_diff
from profd.trace import diff
from profd.trace._diff import lines
from tests.support.loaded_scenes import OnMachine

SOURCE = ["def prepare():", "    decode()", "    resize()"]


def preparing(*lengths, first=2):
    def step(job, _):
        for line, length in enumerate(lengths, first):
            job.python(length, line=line)
        job.multiply(10_000)

    return OnMachine().steps(step)


def test_a_function_whose_source_is_unknown_is_compared_whole(traced, capsys):
    a = traced(preparing(5000, 20_000))
    assert diff(a, traced(preparing(5000, 20_000, first=30))).lines == ()
    result = diff(a, traced(preparing(5000, 8000, first=30)))
    [line] = result.lines
    assert line.where == "prepare (/job/train.py:31)"
    assert (line.a_ms, line.change_ms) == pytest.approx((25, -12), abs=0.3)
    print_diff(result, "ab", 3)
    assert "prepare (train.py:31)" in capsys.readouterr().out


def test_lines_that_an_edit_has_moved_are_compared_one_by_one(traced, monkeypatch):
    sources = iter((SOURCE, ["import os", *SOURCE]))
    monkeypatch.setattr(lines, "_reader", lambda _: {"/job/train.py": next(sources)}.get)
    result = diff(traced(preparing(5000, 20_000)), traced(preparing(15_000, 4000, first=3)))
    assert [(line.where, round(line.change_ms)) for line in result.lines] == [
        ("prepare (/job/train.py:4)", -16),
        ("prepare (/job/train.py:3)", 10),
    ]


def test_only_python_that_is_older_than_the_job_is_read(tmp_path):
    for name in ("train.py", "notes.txt"):
        (tmp_path / name).write_text("\n".join(SOURCE))
    (tmp_path / "binary.py").write_bytes(b"\xff\xfe")
    os.mkfifo(tmp_path / "pipe.py")
    later, file = time.time() + 60, str(tmp_path / "train.py")
    assert lines.read_if_older(later, file) == SOURCE
    for name in ("notes.txt", "binary.py", "pipe.py", "absent.py", "\0.py"):
        assert not lines.read_if_older(later, str(tmp_path / name))
    os.utime(file, (0, 0))  # as when an older version is moved into its place
    assert not lines.read_if_older(later - 3600, file)
