"""The trace's temporary file has no name while Kineto writes it."""

import errno
import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from profd.agent._recorders.kineto.scratch import Scratch
from tests.support.site import eventually

pytestmark = pytest.mark.recorders("kineto")


def is_saving(job):
    for link in Path(f"/proc/{job.pid}/fd").iterdir():
        with suppress(OSError):
            if "profd-trace-" in os.readlink(link) and link.stat().st_size:
                return True
    return False


def test_a_job_that_is_killed_while_it_saves_leaves_nothing_behind(site):
    job = site.job("hazards.anything", "dense", env={"TMPDIR": str(site.root)})
    site.trigger(job, active_iters=10)
    eventually(lambda: is_saving(job))
    job.process.kill()
    job.wait(-signal.SIGKILL)
    assert not list(site.root.glob("profd-trace-*"))


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    yield (made := Scratch(may_wait=False))
    made.close()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("sandboxed", [False, True])
def test_kineto_saves_valid_json_in_silence(scratch, sandboxed, monkeypatch, capfd):
    import torch

    def refuse(*_):
        raise OSError(errno.EROFS, "")

    if sandboxed:
        monkeypatch.setattr(os, "rename", refuse)
    with torch.autograd.profiler.profile(use_kineto=True) as profile:
        torch.ones(1).sin()
    capfd.readouterr()
    scratch.create(operators=1)(profile.kineto_results.save)
    trace = scratch.take()
    events = json.loads(os.read(trace.fileno(), 1 << 20))["traceEvents"]
    trace.close()
    assert "aten::sin" in [event["name"] for event in events]
    assert capfd.readouterr().err == ""


def test_a_trace_that_was_cut_short_is_not_taken(scratch):
    scratch.create(operators=1)(lambda path: Path(path[:-1]).write_text('{"traceEvents": [{}'))
    assert scratch.take() is None
    assert "could not" in scratch.problem
