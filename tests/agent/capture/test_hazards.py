"""Stalls, budgets, faults and collectives."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from profd.model import Busy, NoAgent, State
from tests.support.packages import slow_exporter
from tests.support.site import eventually

pytestmark = pytest.mark.recorders("kineto")


@pytest.fixture(scope="module")
def site(shared_site):
    return shared_site


@pytest.fixture
def job(site, hazardous_job):
    yield hazardous_job
    eventually(lambda: not any(p.capture_id for p in site.client.processes()))
    assert hazardous_job.ask("profiling") is False
    assert site.counts(site.capture(hazardous_job, active_iters=2))["aten::addmm"] == 4


@pytest.mark.recorders("kineto", "ring")
def test_a_window_inside_a_stall_says_so_and_where(site, job):
    job.tell("stall 60")
    job.expect("stalled")
    done = site.profctl("trigger", "--pid", job.pid, "--duration", 0.1, "--timeout", 2, status=1)
    job.tell("resume")
    assert "Nothing was recorded" in done.stderr and "taking no steps" in done.stderr
    assert "kit.py" in done.stderr


@pytest.mark.recorders("kineto", "ring")
def test_the_deadline_takes_the_profiler_off_a_job_that_has_stalled(site, job):
    capture = site.trigger(job, until_stopped=True, timeout_s=2)
    site.reach(capture, State.RECORDING, steps=1)
    job.tell("stall 60")
    [target] = site.result(capture, State.PARTIAL).targets
    job.tell("resume")
    assert "timeout" in target.reason and "kit.py" in target.reason


@pytest.mark.parametrize(("command", "said"), [("block", "hazards.py"), ("hold_gil", "the GIL")])
def test_a_job_stuck_in_c_times_out_and_delivers_when_it_can(site, job, command, said):
    capture = site.trigger(job, until_stopped=True, timeout_s=1.5)
    site.reach(capture, State.RECORDING, steps=1)
    job.tell(f"{command} 7")
    reason = site.result(capture, State.FAILED).targets[0].reason
    assert "Timed out" in reason and said in reason
    eventually(lambda: site.client.capture(capture.id).state.has_result)


@pytest.mark.parametrize("flags", [{}, {"shapes": True}, {"stacks": True, "scopes": ("user",)}])
def test_the_memory_budget_ends_a_window_early(site, job, flags):
    options = {"active_iters": 10**6, "max_memory_bytes": 10 << 20, **flags}
    [target] = site.capture(job, State.PARTIAL, **options).targets
    assert "memory budget of 10 MB" in target.reason and "--max-memory" in target.reason
    assert target.steps > 1


def test_the_memory_budget_holds_within_one_endless_step(site, job):
    capture = site.trigger(job, active_iters=10**6, max_memory_bytes=100 << 20)
    site.reach(capture, State.RECORDING)
    job.tell("spin")
    reason = site.result(capture, State.PARTIAL).targets[0].reason
    job.tell("resume")
    assert "memory budget" in reason


def test_the_budget_covers_the_peak_of_finishing(site):
    job = site.job("hazards.anything", "dense")

    def peak():
        with open(f"/proc/{job.pid}/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if "VmHWM" in line)

    site.capture(job, active_iters=1)
    for flags in ({}, {"shapes": True}, {"memory": True}):
        with open(f"/proc/{job.pid}/clear_refs", "w") as file:
            file.write("5")
        before = peak()
        site.capture(job, State.PARTIAL, active_iters=10**6, max_memory_bytes=100 << 20, **flags)
        assert 30 << 20 < peak() - before < 100 << 20, flags
    job.finish()


def test_a_job_stopped_while_finishing_is_named_with_its_phase(site):
    job = site.job("hazards.anything", "dense", env={"RANK": "3"})
    capture = site.trigger(job, until=State.FINISHING, active_iters=20, timeout_s=4)
    os.kill(job.pid, signal.SIGSTOP)
    message = site.profctl("show", capture.id, "--wait", status=1).stderr
    assert "Rank 3" in message and "while finishing" in message and "kill -CONT" in message
    assert [p.stale for p in site.client.processes() if p.pid == job.pid] == [True]
    os.kill(job.pid, signal.SIGCONT)
    eventually(lambda: site.client.capture(capture.id).state is State.COMPLETE)
    job.finish()


@pytest.mark.recorders("kineto", "ring")
def test_of_two_triggers_or_two_cancels_at_once_one_wins(site, job):
    def race(action):
        with ThreadPoolExecutor() as pool:
            attempts = [pool.submit(action) for _ in range(2)]
        [error] = [attempt.exception() for attempt in attempts if attempt.exception()]
        assert isinstance(error, Busy)
        return next(attempt.result() for attempt in attempts if not attempt.exception()), str(error)

    for _ in range(5):
        capture, told = race(lambda: site.trigger(job, until_stopped=True))
        assert capture.id in told
        _, told = race(lambda capture=capture: site.client.cancel(capture.id))
        assert "cancelled" in told
        site.result(capture, State.CANCELLED)


@pytest.mark.long
@pytest.mark.recorders("kineto", "ring")
def test_memory_threads_and_descriptors_stay_flat_over_200_captures(site, job):
    def after(captures):
        for number in range(captures):
            capture = site.trigger(job, until_stopped=True, shapes=bool(number % 2), modules=True)
            site.reach(capture, State.RECORDING)
            # Checking a trace takes the daemon longer than making it takes the job.
            (site.client.cancel if number % 10 else site.client.stop)(capture.id)
            site.client.wait(capture.id)
        return job.ask("resources")

    early, late = after(20), after(180)
    eventually(lambda: job.ask("resources")["files"] <= early["files"])
    assert late["threads"] <= early["threads"]
    assert late["memory"] - early["memory"] < 5 << 20


def test_a_torch_without_kineto_refuses(site):
    job = site.job("hazards.pretends", "no_kineto", agent=False)
    with pytest.raises(NoAgent, match="without Kineto"):
        site.trigger(job)
    job.finish()


def test_a_torch_that_cannot_be_checked_stops_inline_and_says_so(site):
    env = {"XDG_CACHE_HOME": str(site.root)}
    job = site.job("hazards.pretends", "future", agent=False, env=env)
    inline, others = site.capture(job, active_iters=2).targets[0].notes
    why = "could not check torch 3.7.0 (the job's executable is not a Python interpreter)"
    assert why in inline and "paused the job" in inline
    assert why in others and "the flight recorder" in others
    job.finish()


@pytest.mark.parametrize(
    "where",
    [
        "profd.agent._plan.window:Window.boundary",
        "profd.agent._spans.span_log:SpanLog.sample",
        "profd.agent._capture.outcome:Outcome.conclude",
    ],
    ids=["training thread", "link thread", "finisher"],
)
def test_an_error_in_the_agent_switches_it_off_and_spares_the_job(site, where):
    job = site.job("hazards.anything")
    events = site.client.events()
    capture = site.trigger(job, until=State.RECORDING, duration_s=1.0)
    job.ask(f"break_agent {where}")
    assert "ZeroDivisionError" in site.client.wait(capture.id).targets[0].reason
    assert next(event for event in events if event.kind == "agent.fault").pid == job.pid
    with pytest.raises(NoAgent, match="switched itself off"):
        site.trigger(job)
    assert job.ask("profiling") is False
    job.finish()


def test_no_finaliser_of_ours_runs_where_it_would_swallow_a_signals_exception(site):
    job = site.job("hazards.finalisers")
    job.ask("forget")
    capture = site.trigger(job, until=State.RECORDING, until_stopped=True)
    assert job.ask("free") == []
    site.result(site.client.stop(capture.id))
    site.client.processes()  # by its answer, the agent has let go of the capture
    assert job.ask("free") == []
    job.finish()


@pytest.mark.recorders("kineto", "ring")
@pytest.mark.parametrize("captures", [8, pytest.param(40, marks=pytest.mark.long)])
def test_what_a_signal_handler_raises_inside_the_agent_reaches_the_job(site, captures):
    job = site.job("hazards.signals")
    for _ in range(captures):
        [target] = site.client.wait(site.trigger(job, active_iters=300).id).targets
        assert target.state.has_result, target.reason
    counts = job.ask("counts")
    assert counts["caught"] == counts["raised"] > 100
    job.finish()


@pytest.mark.recorders("kineto", "ring")
def test_a_job_that_closes_every_descriptor_keeps_its_files_and_its_agent(site):
    job = site.job("hazards.anything")
    capture = site.trigger(job, until=State.RECORDING, duration_s=1.0)
    job.ask("close_files")
    site.client.wait(capture.id)
    eventually(lambda: any(p.pid == job.pid and not p.capture_id for p in site.client.processes()))
    site.capture(job, active_iters=2)
    assert job.ask("own_files") == [0] * 8
    job.finish()


def test_quotes_that_spoil_kinetos_json_are_repaired(site):
    job = site.job("hazards.unpatched_names", fresh=True)
    calls = site.counts(site.capture(job, active_iters=3))
    # From torch 2.14 on, Kineto keeps its JSON valid by writing apostrophes.
    assert calls['a "quoted" name'] + calls["a 'quoted' name"] == calls["plain"] == 3
    job.finish()


def test_collectives_close_their_scopes_before_the_events_are_freed(site, guarded):
    ranks = site.ranks("hazards.ddp", env=guarded)
    for number in range(10):
        captures = [site.trigger(r, active_iters=2, inline_finish=number % 4 == 3) for r in ranks]
        for capture in captures:
            assert site.counts(site.result(capture))["aten::mse_loss"] == 2
    ranks[0].finish()
    ranks[1].wait()


def test_a_collective_still_in_flight_is_waited_for_or_else_the_trace_is_dropped(site, guarded):
    first, second = site.ranks("hazards.late_collective", env=guarded)
    capture = site.trigger(first, until=State.RECORDING, until_stopped=True)
    first.ask("start")
    site.client.stop(capture.id)
    site.reach(capture, State.FINISHING)
    goal = first.ask("step") + 200
    eventually(lambda: first.ask("step") > goal)
    assert site.client.capture(capture.id).state is State.FINISHING
    second.ask("start")
    assert first.ask("wait") and second.ask("wait")
    site.result(capture)

    first.ask("shorten profd.agent._recorders.kineto.profiler:OTHER_THREADS_WAIT_S")
    capture = site.trigger(first, until=State.RECORDING, until_stopped=True)
    first.ask("start")
    site.client.stop(capture.id)
    assert "could have crashed" in site.result(capture, State.FAILED).targets[0].reason
    second.ask("start")
    assert first.ask("wait") and second.ask("wait")
    site.capture(first, active_iters=2)
    first.finish()
    second.finish()


@pytest.mark.long
def test_a_slow_exporter_on_one_rank_holds_up_no_collective(site, tmp_path):
    """The exporter outlasts the collective timeout, which would kill both ranks if they waited."""
    first, second = site.ranks("hazards.ddp", "5")
    flags = ("--pa", 5, "--export", "slow", "--export-timeout", "6s")
    site.profctl("trigger", "--pid", first.pid, *flags, env=slow_exporter(tmp_path), status=3)
    first.finish()
    second.wait()


@pytest.mark.skipif(sys.version_info[:2] >= (3, 14), reason="its collector may be incremental")
def test_a_first_capture_brings_on_no_full_collection_even_if_one_is_due(shared_site):
    shared_site.client.info()
    job = shared_site.job("hazards.full_collection_is_due")
    before = job.ask("make_due")
    shared_site.capture(job, active_iters=20, shapes=True, modules=True)
    assert job.ask("collections") == before
    assert job.ask("allocate") == before + 1
    job.finish()
