"""The watcher on a fake clock. The test says what the training thread is doing at each moment."""

import json
import sys
from types import SimpleNamespace

import pytest
from google.protobuf import json_format

from profd._diagnosis.incidents.explanation import explain
from profd.agent._link import link
from profd.agent._process import gc_timing, stacks, threads
from profd.agent._process.pytorch import compiler
from profd.agent._recorders.sampling.background import BackgroundSamples
from profd.agent._recorders.sampling.sampler import Round, Sample
from profd.agent._run_log.run_log import RunLog
from profd.agent._shared.samples import PAUSED
from profd.agent._steps.history import History
from profd.agent._watch.incident_queue import MAX_PER_MINUTE, IncidentQueue
from profd.agent._watch.slow_steps import Rule
from profd.agent._watch.watcher import Watcher
from profd.daemon._agents import connection, run_log
from profd.model import Incident, wire
from profd.v1.agent_pb2 import Caught

SLOW, HANG = Rule("slow", 3, None, None), Rule("hang", None, None, 10)


class Job:
    """Plays a job and its link thread, and takes the daemon's place for incidents."""

    up = True

    def __init__(self, clock):
        self.clock, self.history, self.queue = clock, History(), IncidentQueue(self)
        self.log = RunLog(self.history)
        self.watcher = Watcher(self.history, self.log, self.queue)
        self.background = BackgroundSamples(self.history, SimpleNamespace(cost_ns=10**6))
        self.background.listeners = [self.log.take]
        self.incidents, self.samples, self.compile_ns = [], 0, 0
        self.function, self.capturing, self.daemon_stores = "forward", False, True
        self._next_tick = self._next_sample = clock.ns

    def send(self, message):
        caught = json_format.Parse(json.dumps(message["caught"]), Caught())
        self.incidents.append(
            explain(wire.value(caught.incident, Incident), run_log.evidence(caught))
        )
        if self.daemon_stores:
            self.queue.forget(caught.number)

    def stack(self, thread, before_entry=False):
        return (("main", "train.py", 1), (self.function, "train.py", 7))

    def sample(self, delay=""):
        self.samples += 1
        thread = Sample(threads.get_ident(), 1, "", stacks.stack_of(0), "")
        self.background.take(Round(0, 0, [thread], delay))
        self.background.needed_ns = self.watcher.sample_interval_ns()
        self._next_sample = self.clock.ns + self.background.interval_ns()

    def run(self, seconds, function="forward"):
        self.function, end = function, self.clock.ns + round(seconds * 1e9)
        while (due := min(self._next_sample, self._next_tick)) < end:
            self.clock.ns = max(self.clock.ns, due)
            if due == self._next_sample:
                self.sample()
            else:
                self._next_tick = self.clock.ns + round(self.watcher.tick(self.capturing) * 1e9)
                self.log.tick()
        self.clock.ns = end

    def steps(self, count, seconds=0.1, **extra):
        """Each step runs `forward`, and then the functions in `extra` for that many seconds."""
        for _ in range(count):
            self.run(seconds)
            for function, length in extra.items():
                self.run(length, function)
            self.history.advance()

    def seen(self, *fields):
        return [tuple(getattr(incident, field) for field in fields) for incident in self.incidents]


@pytest.fixture
def job(clock, monkeypatch):
    made = Job(clock)
    monkeypatch.setattr(stacks, "stack_of", made.stack)
    monkeypatch.setattr(compiler, "time_spent_ns", lambda: made.compile_ns)
    monkeypatch.setattr(compiler, "is_compiling", lambda stack: made.function == "compile")
    monkeypatch.setattr(threads, "idents", list)  # no thread runs an event loop
    monkeypatch.setattr(gc_timing, "total_ns", [0])
    made.watcher.set_rules([SLOW, HANG])
    made.steps(30)
    return made


@pytest.mark.parametrize("uses_gpu", [True, False])
def test_a_host_that_runs_ahead_is_judged_by_whole_periods(job, monkeypatch, uses_gpu):
    def period(**stall):
        job.steps(9, 0.005)
        job.steps(1, 0.005, item=0.95, **stall)

    monkeypatch.setitem(sys.modules, "torch.cuda", SimpleNamespace(_initialized=uses_gpu))
    job.watcher.set_rules([])
    for _ in range(20):
        period()
    job.watcher.tick(False)
    job.watcher.set_rules([SLOW])
    for stall in ({}, {}, {"save": 0.6}):
        period(**stall)
    job.steps(2, 0.005)
    job.run(1)
    assert [round(ms) for [ms] in job.seen("duration_ms")] == [955, 955, 1555][2 * uses_gpu :]


def test_a_slow_step_is_blamed_on_its_extra_time_and_not_on_its_longest_call(job):
    job.watcher.set_rules([Rule("r", 1.5, None, None)])
    job.steps(120, 1)
    job.incidents.clear()
    job.steps(1, 1, save=0.7)
    job.steps(2, 1)
    assert job.seen("kind", "step", "duration_ms", "normal_ms", "where", "rules") == [
        ("slow", 150, 1700, 1000, "save (train.py:7)", ("r",))
    ]


def test_a_new_watch_knows_the_earlier_steps_to_name_a_place_in_a_framework(job, monkeypatch):
    def stack(thread, before_entry=False):
        file = "/site-packages/coach/loop.py"
        return (("main", "train.py", 1), ("fit", file, 2), (job.function, file, 3))

    monkeypatch.setattr(stacks, "stack_of", stack)
    job.steps(100)
    job.watcher = Watcher(job.history, job.log, job.queue)
    job.watcher.set_rules([SLOW])
    job.steps(1, validate=2)
    job.steps(3)
    assert job.seen("where") == [("validate (/site-packages/coach/loop.py:3)",)]


def test_rules_that_a_step_triggers_together_share_one_incident(job):
    job.watcher.set_rules([SLOW, Rule("fixed", None, 0.5, None), Rule("lax", 50, None, None)])
    job.steps(1, save=1)
    job.steps(2)
    assert job.seen("step", "rules") == [(30, ("slow", "fixed"))]


def test_a_lasting_change_is_one_slowdown_and_then_the_new_normal(job):
    job.steps(40, augment=0.3)
    assert job.seen("kind", "step") == [*[("slow", n) for n in range(30, 34)], ("slowdown", 30)]
    assert job.incidents[-1].where == "augment (train.py:7)"


def test_time_in_the_collector_makes_it_a_gc_incident(job):
    gc_timing.total_ns[0] += 900_000_000
    job.steps(1, parse=1)
    job.steps(2)
    assert job.seen("kind", "gc_ms", "where") == [
        ("gc", 900, "garbage collection in parse (train.py:7)")
    ]


def test_a_step_in_which_the_process_did_not_run_is_called_paused(job):
    job.clock.advance(2)
    job.sample(PAUSED)
    job.steps(3)
    assert job.seen("kind", "step") == [("paused", 30)]


def test_steps_that_a_capture_or_a_compilation_slowed_down_are_no_incidents(job):
    job.capturing = True
    job.steps(2, 1)
    job.capturing = False
    job.steps(3)
    job.run(2, "compile")
    job.compile_ns += 2e9
    job.steps(3)
    assert job.incidents == []
    job.steps(1, 1)
    job.steps(1)
    assert job.seen("step") == [(38,)]


def test_a_hang_is_reported_once_while_it_lasts_even_to_a_new_daemon(job):
    job.run(9.9, "all_reduce")
    assert job.incidents == []
    job.run(0.7, "all_reduce")
    assert job.seen("kind", "step", "where") == [("hang", 30, "all_reduce (train.py:7)")]
    job.watcher = Watcher(job.history, job.log, job.queue)
    job.watcher.set_rules([HANG])
    job.run(60, "all_reduce")
    assert len(job.incidents) == 1


def test_a_compilation_gets_ten_times_as_long_before_it_is_a_hang(job):
    job.run(99, "compile")
    assert job.incidents == []
    job.run(2, "compile")
    assert job.seen("kind") == [("hang",)]


def test_sampling_is_sparse_until_a_step_is_overdue_and_in_budget_with_only_a_hang_rule(
    job,
):
    def samples(count, seconds):
        before = job.samples
        job.steps(count, seconds)
        return job.samples - before

    assert samples(10, 0.1) == 20
    assert samples(1, 1) > 50
    job.watcher.set_rules([HANG])
    job.steps(400)
    assert samples(10, 0.1) == 5


def test_an_exiting_job_knows_whether_its_last_step_is_still_to_be_reported(job):
    assert not job.watcher.has_unreported()
    job.steps(1, 1)
    assert job.watcher.has_unreported()
    job.run(0.1)
    assert job.seen("step") == [(30,)] and not job.watcher.has_unreported()


def test_an_incident_with_many_deep_stacks_fits_into_a_message_and_has_its_place(job, monkeypatch):
    def stack(thread, before_entry=False):
        inner = [(f"f{job.samples}_{n}", f"/lib/python3/{n}.py", n) for n in range(300)]
        return (("main", "train.py", 1), (job.function, "train.py", 7), *inner)

    def send(message, send=job.send):
        connection.decode(link.encode(message))
        send(message)

    monkeypatch.setattr(stacks, "stack_of", stack)
    monkeypatch.setattr(job, "send", send)
    job.steps(100)
    job.steps(1, validate=8)
    job.steps(2)
    assert job.seen("where") == [("validate (train.py:7)",)]


def test_a_flood_is_capped_and_the_next_incident_says_how_many_were_left_out(job):
    for _ in range(MAX_PER_MINUTE + 5):
        job.steps(1, 0.35)
        job.steps(3)
    assert len(job.incidents) == MAX_PER_MINUTE
    job.steps(300)
    job.steps(1, 1)
    job.steps(1)
    assert job.incidents[-1].note.startswith("5 before it were left out")


def test_an_incident_is_sent_again_until_a_daemon_has_stored_it(job):
    job.daemon_stores = False
    job.steps(1, 1)
    job.steps(1)
    job.queue.redeliver()
    job.queue.forget(1)
    job.queue.redeliver()
    assert job.seen("step") == [(30,), (30,)]
