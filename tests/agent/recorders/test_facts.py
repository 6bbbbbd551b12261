"""What a capture notes about a job's hooks and debugging aids."""

import sys
import threading
import types
from unittest import mock

import pytest

from profd.agent._recorders.facts import code as bytecode
from profd.agent._recorders.facts.code import Code


@pytest.fixture(scope="module")
def job(shared_site):
    started = shared_site.job("sampled.hooked")
    yield started
    started.finish()


def facts(site, job, **options):
    return site.trace(site.capture(job, active_iters=3, **options)).ranks[0].metadata["profdFacts"]


def test_hooks_are_named_and_counted_without_being_asked(shared_site, job):
    method = "Noter.__call__" if sys.version_info >= (3, 11) else "__call__"
    assert facts(shared_site, job)["hooks"] == {"note": 5, method: 1}


@pytest.mark.parametrize(
    ("aid", "noted"),
    [("tracemalloc", "tracemalloc"), ("trace", "trace function"), ("profile", "profile function")],
)
def test_a_debugging_aid_that_is_left_on_is_noted(shared_site, job, aid, noted):
    job.ask(f"use {aid}")
    assert facts(shared_site, job)["tracer"] == noted


@pytest.mark.parametrize("options", [{}, {"shapes": True, "warmup": 2}, {"stacks": True}])
def test_the_capture_itself_is_no_debugging_aid(shared_site, job, options):
    job.ask("use nothing")
    assert facts(shared_site, job, **options)["tracer"] == ""


def test_the_jobs_loops_and_the_lines_that_name_settings_are_noted():
    namespace = {}
    source = """
from torch.utils.data import DataLoader
def load(data):
    return DataLoader(data,
        num_workers=0)
def train(note):
    for _ in range(1):
        note()
    while not note:
        pass
    return 0
"""
    exec(compile(source, "/job/train.py", "exec"), namespace)
    job, code = types.ModuleType("job"), Code()
    vars(job).update(namespace, __file__="/job/train.py")
    namespace["train"](lambda: code.note_running(threading.get_ident()))
    with (
        mock.patch.object(sys, "modules", {"job": job}),
        mock.patch.object(bytecode, "_BUDGET_S", 9),
    ):
        found = code.facts()
    loops = sorted(row[2:] for row in found["loops"] if row[:2] == ("train", "/job/train.py"))
    assert loops[0] == (7, 8)
    assert [first for first, _ in loops] == [7, 9]
    named = {row[3]: row[0] for row in found["mentions"] if row[1] == "/job/train.py"}
    assert named == {"DataLoader": "load", "num_workers": "load"}
