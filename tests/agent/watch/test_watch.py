"""Real stalls in real jobs are caught as they happen, with their step and their cause."""

import os
import signal
import time

import pytest

from profd.client import Rule, Selector
from profd.model import State
from tests.support.site import JOBS, eventually


@pytest.fixture(scope="module")
def job(shared_site):
    started = shared_site.job("stalls.planted")
    yield started
    started.finish()


@pytest.fixture
def watch(shared_site):
    """Adds rules for one test. A busy machine makes stalls of its own, so tests look for theirs."""

    def add(job, **limits):
        rule = shared_site.client.add_rule(Rule(pids=(job.pid,), **limits))
        go_on(shared_site, job, 2)
        return rule

    yield add
    for rule in shared_site.client.rules():
        shared_site.client.remove_rule(rule.id)


def go_on(site, job, steps):
    def step():
        return site.client.processes(job.pid)[0].step

    first = step()
    eventually(lambda: step() >= first + steps)


def caught(site, job, step=None, since=0, kinds=("slow", "gc", "paused")):
    def look():
        found = site.client.incidents(job.pid)
        return [i for i in found if step in (None, i.step) and i.step >= since and i.kind in kinds]

    return eventually(look)[0]


def place_of(function, text):
    """As an incident names the first line of a function that holds the text."""
    lines = (JOBS / "stalls.py").read_text().splitlines()
    start = next(n for n, line in enumerate(lines) if f"def {function.split('.')[-1]}(" in line)
    number = next(n for n in range(start, len(lines)) if text in lines[n]) + 1
    return f"{function} ({JOBS / 'stalls.py'}:{number})"


def test_a_stall_in_one_step_of_200_is_caught_ten_times_out_of_ten(shared_site, job, watch):
    watch(job, slow_factor=3)
    steps = [job.ask(f"plant upload_checkpoint {200 * n}") for n in range(10)]
    for step in steps:
        incident = caught(shared_site, job, step)
        assert (incident.kind, incident.where) == ("slow", place_of("upload_checkpoint", "sleep"))
        assert incident.duration_ms >= 400 > incident.normal_ms


@pytest.mark.parametrize("function", ["count_tokens", "parse_in_c"])
def test_a_stall_that_keeps_the_gil_busy_is_explained_too(shared_site, job, watch, function):
    watch(job, slow_s=0.3)
    incident = caught(shared_site, job, job.ask(f"plant {function}"))
    assert incident.kind == "slow" and incident.where.startswith(f"{function} (")


@pytest.mark.parametrize(
    ("planted", "blamed", "note"),
    [
        ("raise_to_a_power", "raise_to_a_power", "or just before"),
        ("compress_beside", "compress_in_c", "Another thread"),
    ],
)
def test_a_held_gil_is_not_blamed_on_whatever_runs_next(
    shared_site, job, watch, planted, blamed, note
):
    watch(job, slow_factor=3)
    incident = caught(shared_site, job, job.ask(f"plant {planted}"))
    assert incident.where.startswith(f"{blamed} (") and note in incident.note


def test_a_capture_that_is_only_waiting_hides_no_stall(shared_site, job, watch):
    watch(job, slow_factor=3)
    capture = shared_site.trigger(job, wait=10**6)
    assert "upload_checkpoint" in caught(shared_site, job, job.ask("plant upload_checkpoint")).where
    shared_site.result(shared_site.client.cancel(capture.id), State.CANCELLED)


def test_a_jobs_earliest_and_last_steps_are_checked(shared_site, watch):
    job = shared_site.job("stalls.last_step", env={"SLURM_JOB_ID": "77", "PROFD_JOB": "nightly"})
    eventually(lambda: job.pid in [each.pid for each in shared_site.client.processes()])
    shared_site.client.add_rule(Rule(pids=(job.pid,), slow_s=0.3))
    # Its agent answers only after it has read the rule.
    eventually(lambda: not shared_site.client.processes(job.pid)[0].stale)
    job.finish()
    found = eventually(lambda: shared_site.client.incidents(Selector(jobs=("slurm-77",))))
    assert found[-1].step == 12


def test_a_collection_is_named_as_one(shared_site, job, watch):
    watch(job, slow_factor=3)
    incident = caught(shared_site, job, job.ask("plant clear_caches"))
    assert incident.kind == "gc" and incident.where.startswith("garbage collection")
    assert incident.duration_ms >= incident.gc_ms >= 400


def test_a_stall_that_is_over_before_the_step_is_late_is_not_blamed_on_usual_work(
    shared_site, job, watch
):
    job.ask("delay usual 0.5")
    go_on(shared_site, job, 1)
    watch(job, slow_s=0.85)
    go_on(shared_site, job, 2)
    incident = caught(shared_site, job, job.ask("plant upload_checkpoint"))
    job.ask("delay usual 0")
    assert incident.where == place_of("upload_checkpoint", "sleep")


def test_no_code_is_blamed_for_a_time_in_which_the_process_was_stopped(shared_site, job, watch):
    watch(job, slow_s=0.5)
    first = job.ask("step")
    os.kill(job.pid, signal.SIGSTOP)
    time.sleep(0.7)  # the fault itself
    os.kill(job.pid, signal.SIGCONT)
    incident = caught(shared_site, job, since=first)
    assert (incident.kind, incident.where, incident.frames) == ("paused", "", ())


@pytest.mark.parametrize("source", ["sample", "item"])
def test_the_history_has_each_steps_wait_for_input(shared_site, job, source):
    number = job.ask(f"delay {source} 0.2")
    go_on(shared_site, job, 3)
    [history] = shared_site.client.steps(job.pid)
    steps = {step.step: step for step in history.steps}
    assert list(steps) == list(range(min(steps), max(steps) + 1)) and len(steps) <= 2000
    assert steps[number].duration_ms >= steps[number].data_wait_ms >= 200
    assert steps[number + 1].data_wait_ms < 200
    assert history.steps[-1].memory_bytes > 50 << 20


def test_a_lasting_slowdown_is_captured_within_the_cool_down_and_the_cap(shared_site, job, watch):
    def slow_down():
        job.ask("delay log 0")
        go_on(shared_site, job, 3)
        incident = caught(shared_site, job, since=job.ask("delay log 0.25"), kinds=["slowdown"])
        assert incident.where == place_of("log_metrics", "sleep")
        capture = incident.capture_id and shared_site.client.wait(incident.capture_id)
        # Without the rule's capture, it may have its past steps from the flight recorder.
        return incident, capture if capture and capture.caller != "incident" else None

    rule = watch(job, slow_s=0.2, capture_steps=2, cooldown_s=0, max_captures=1)
    _, capture = slow_down()
    assert (capture.state, capture.targets[0].steps) == (State.COMPLETE, 2)
    assert capture.caller == f"rule {rule.id}"
    assert capture.targets[0].normal_step_ms >= 250
    incident, capture = slow_down()
    assert not capture and "--max-captures" in incident.note
    job.ask("delay log 0")
    shared_site.client.remove_rule(rule.id)
    watch(job, slow_s=0.2, capture_steps=1)
    assert slow_down()[1]
    incident, capture = slow_down()
    assert not capture and "--cooldown" in incident.note
    job.ask("delay log 0")


def test_a_hang_is_reported_while_it_lasts_and_a_trigger_says_where_it_is(shared_site, job, watch):
    watch(job, hang_s=1)
    step = job.ask("plant stuck_in_python")
    incident = caught(shared_site, job, step, kinds=["hang"])
    assert "stuck_in_python" in [frame.function for frame in incident.frames]
    shared_site.kill_daemon()
    [target] = shared_site.capture(job, State.FAILED, active_iters=1, timeout_s=1.5).targets
    assert "taking no steps, in " in target.reason and "profctl stacks" in target.reason
    assert [i.step for i in shared_site.client.incidents(job.pid)].count(step) == 1
    job.tell("resume")


def test_a_hang_that_releases_the_gil_is_still_one_incident(shared_site, job, watch):
    rule = watch(job, hang_s=1)
    step = job.ask("plant stuck_in_c_and_then_in_python")
    job.expect("stalled")
    stalled = time.time()

    def hangs():
        found = shared_site.client.incidents(job.pid)
        return [i for i in found if rule.id in i.rules and i.time > stalled]

    [silence] = eventually(hangs)
    assert not silence.frames
    job.tell("resume")
    job.expect("stalled")
    eventually(lambda: any(incident.frames for incident in hangs()))
    [incident] = hangs()
    job.tell("resume")
    assert incident.step == step and "was silent" in incident.note
    assert "stuck_in_c_and_then_in_python" in [frame.function for frame in incident.frames]


def test_an_incident_with_no_daemon_is_stored_once_by_the_next(shared_site, job, watch):
    rule = watch(job, slow_factor=3)
    shared_site.kill_daemon()
    step = job.ask("plant upload_checkpoint")
    eventually(lambda: job.ask("step") > step + 100)
    assert caught(shared_site, job, step).rules == (rule.id,)
    shared_site.kill_daemon()
    go_on(shared_site, job, 2)
    assert caught(shared_site, job, job.ask("plant upload_checkpoint")).rules == (rule.id,)
    assert [i.step for i in shared_site.client.incidents(job.pid)].count(step) == 1


def test_a_recompile_is_reported_with_its_guard_and_is_as_without_an_agent(shared_site, watch):
    job = shared_site.job("stalls.compiled", ready=False, fresh=True)
    alone = shared_site.job("stalls.compiled", agent=False, ready=False)
    job.expect("ready"), alone.expect("ready")
    assert job.ask("counters") == alone.ask("counters")
    alone.finish()
    watch(job, slow_factor=3)
    first = job.ask("step")
    job.ask("reshape")
    reshaped = job.ask("step")
    go_on(shared_site, job, 30)
    job.ask("stall")
    incidents = lambda: shared_site.client.incidents(job.pid)  # noqa: E731
    eventually(lambda: any("upload_checkpoint" in incident.where for incident in incidents()))
    [history] = shared_site.client.steps(job.pid)
    around = [step for step in history.steps if first <= step.step <= reshaped]
    compiling = max(around, key=lambda step: step.duration_ms)
    assert compiling.duration_ms > 3 * history.process.step_ms + 50
    [found] = [incident for incident in incidents() if incident.step == compiling.step]
    assert found.kind == "recompile" and found.duration_ms > 0 and "stalls.py" in found.where
    assert "size mismatch" in found.guard
    assert "Guard: " in shared_site.profctl("incidents", "--pid", job.pid, "--last", 99).stdout
    job.finish()


def test_a_loaders_errors_and_warnings_look_as_without_an_agent(site):
    jobs = [
        site.job("stalls.faulty_loader", agent=agent, ready=False, fresh=True)
        for agent in (True, False)
    ]
    assert jobs[0].expect("seen") == jobs[1].expect("seen")


def test_time_between_two_epochs_is_no_wait_for_input(site):
    job = site.job("stalls.epochs")
    for step in site.client.steps(job.pid)[0].steps:
        assert 45 <= step.data_wait_ms <= step.duration_ms - 300
    job.finish()


@pytest.mark.long
@pytest.mark.timeout(900)
def test_ten_thousand_steady_steps_raise_no_alarm(site):
    """From the job's first step on. It needs a machine that is doing nothing else."""
    site.client.add_rule(Rule(slow_factor=3, hang_s=5))
    job = site.job("stalls.planted", "dense")
    assert caught_after(site, job, job.ask("plant upload_checkpoint 10000")) == 1
    job.finish()


def caught_after(site, job, step):
    while job.ask("step") < step:
        time.sleep(1)
    caught(site, job, step)
    return len(site.client.incidents())
