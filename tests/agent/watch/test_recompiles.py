"""Recompiles on a fake clock, with made-up records in the place of dynamo's."""

import sys
from types import SimpleNamespace

import pytest

from profd.agent._process.pytorch import compilations
from profd.agent._steps.history import History
from profd.agent._watch import recompiles
from profd.agent._watch.incident_queue import IncidentQueue
from profd.agent._watch.slow_steps import Rule


class Job:
    up = True

    def __init__(self, clock):
        self.clock, self.history, self.records, self.incidents = clock, History(), [], []
        self.dynamo = SimpleNamespace(
            get_compilation_metrics=lambda: self.records[-64:], cumulative_time_spent_ns={"all": 0}
        )
        self.queue = IncidentQueue(self)
        self.recompiles = recompiles.Recompiles(self.history, self.queue)

    def send(self, message):
        self.incidents.append(message["caught"]["incident"])

    def wait(self, seconds, flush=False):
        for _ in range(round(seconds * 10)):
            self.clock.advance(0.1)
            self.recompiles.tick([Rule("r", 3, None, None)], flush)

    def compile(self, name="forward", **fields):
        start = self.clock.ns // 1000 + 1
        self.wait(0.5)
        fields = {"recompile_reason": "0/0: n == 1\nUser stack trace:", **fields}
        place = {"co_name": name, "co_filename": "train.py", "co_firstlineno": 3}
        times = {"start_time_us": start, "end_time_us": start + 500_000}
        self.records.append(SimpleNamespace(**{"compile_id": "0/1", **place, **times, **fields}))
        self.dynamo.cumulative_time_spent_ns["all"] += 1

    def steps(self, count):
        for _ in range(count):
            self.history.advance()
            self.wait(0.1)


@pytest.fixture
def job(clock, monkeypatch):
    monkeypatch.setattr(recompiles, "time_ns", lambda: clock.ns)
    made = Job(clock)
    monkeypatch.setitem(sys.modules, "torch._dynamo.utils", made.dynamo)
    made.compile(recompile_reason=None)
    return made


def test_a_steps_recompiles_are_one_incident_but_not_during_start_up(job):
    job.steps(1), job.compile(), job.steps(20), job.compile("other", recompile_reason=None)
    job.steps(1)
    assert job.incidents == []
    job.compile("head", compile_id="1/1"), job.compile(), job.compile(None), job.steps(1)
    [found] = job.incidents
    assert (found["step"], found["count"], found["duration_ms"]) == (22, 2, 1500)
    assert (found["where"], found["guard"]) == ("forward (train.py:3)", "n == 1")
    assert "head (train.py:3)" in found["note"]


def test_recompiling_in_every_step_makes_few_incidents_that_count_them_all(job):
    job.steps(20)
    for _ in range(200):
        job.compile(), job.steps(1)
    job.wait(0.1, flush=True)
    assert len(job.incidents) < 10 and sum(each["count"] for each in job.incidents) == 200


def test_with_no_steps_start_up_ends_when_compiling_pauses(job):
    job.compile(), job.wait(10)
    assert job.incidents == []
    job.compile(), job.wait(2)
    assert [each["count"] for each in job.incidents] == [1]


def test_reaching_the_limit_is_reported_even_during_start_up(job):
    job.compile(None, compile_id="0/8", fail_reason="Dynamo recompile limit exceeded")
    job.steps(1)
    assert "uncompiled" in job.incidents[0]["note"]


def test_a_torch_that_keeps_no_reason_still_tells_a_recompile(job):
    job.compile(cache_size=1)
    del job.records[-1].recompile_reason
    job.records.append(SimpleNamespace())
    assert [each["reason"] for each in compilations.recent()] == ["", "unknown"]
