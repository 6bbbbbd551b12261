"""The flight recorder in real jobs: what it keeps, and when it stays off."""

import os
import signal
import sys
from collections import Counter

import pytest

from profd.agent._recorders.ring import layout
from profd.model import NoAgent, State
from profd.trace import Kind
from tests.support.site import eventually, named, step_numbers


def process(site, job):
    return site.client.processes(getattr(job, "pid", job))[0]


def after_steps(site, job, count):
    wanted = process(site, job).step + count
    eventually(lambda: process(site, job).step > wanted)


@pytest.fixture(scope="module")
def light(shared_site):
    job = shared_site.job("ring.light", env={"PROFD_RECORDER": "always"})
    after_steps(shared_site, job, 12)
    yield job
    job.finish()


def test_past_steps_have_their_operators_scopes_input_waits_and_every_thread(shared_site, light):
    site, before = shared_site, process(shared_site, light).step
    capture = site.capture(light, last_steps=10)
    [target], spans = capture.targets, site.spans(capture)
    assert (target.recorder, target.steps, target.operator_steps) == ("ring", 10, 10)
    assert before - 10 <= target.first_step and target.last_step < process(site, light).step
    assert step_numbers(spans) == list(range(target.first_step, target.last_step + 1))
    assert [span["args"]["step"] for span in named(spans, "forward")] == step_numbers(spans)
    calls = Counter(span["name"] for span in spans)
    assert [calls[name] for name in ("own", "batches", "aten::addmm", "AddmmBackward0")] == [10] * 4
    trace = site.trace(capture)
    assert {e.track.name for e in trace.spans() if e.name == "aten::erf"} == {"helper"}
    assert {trace.tracks[sample.track].name for sample in trace.samples} == {"MainThread", "helper"}


@pytest.mark.parametrize("recorder", ["ring", "kineto"])
def test_the_steps_around_a_window_keep_their_operators(shared_site, light, recorder):
    window = shared_site.capture(light, active_iters=2, wait=2, warmup=1, recorder=recorder)
    assert shared_site.counts(window)["aten::addmm"] == 2
    past = shared_site.capture(light, State.PARTIAL, last_steps=10_000)
    [rank], first = shared_site.client.summary(past.id).ranks, window.targets[0].first_step
    assert [s.operators for s in rank.steps if first - 3 <= s.step <= first + 2] == [True] * 6


def test_every_exporter_and_diff_work_on_past_steps(shared_site, light):
    formats = [
        f"--export={name}" for name in ("chrome", "perfetto", "speedscope", "html", "parquet")
    ]
    first = shared_site.json("trigger", "--pid", light.pid, "--last", 5, *formats, "-o", "past")
    assert [export["warnings"] for export in first["exports"]] == [[]] * 5
    second = shared_site.json("trigger", "--pid", light.pid, "--last", "300ms")
    assert 3 <= second["targets"][0]["steps"] <= 11
    assert shared_site.json("diff", first["id"], second["id"])["warnings"] == []


@pytest.mark.parametrize("last", ["100000", "1h"])
def test_fewer_steps_than_asked_for_are_partial_and_counted(shared_site, light, last):
    [target] = shared_site.json("trigger", "--pid", light.pid, "--last", last, status=3)["targets"]
    assert (target["state"], target["reason_code"], target["first_step"]) == (
        "partial",
        "not_held",
        1,
    )
    assert f"{target['steps']:,} " in target["reason"] and "holds only" in target["reason"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--last 2.5", "neither a number of steps nor a time"),
        ("--last 0", "must be from 1"),
        ("--last 0s", "more than zero"),
        ("--last 3 --pa 3", "Give one of them"),
        ("--last 3 --shapes", "--shapes cannot apply"),
        ("--last 3 --recorder kineto", "cannot apply"),
        ("--last 3 --sample", "does not go with --sample"),
        ("--recorder ring --memory", "--memory needs Kineto"),
    ],
)
def test_what_cannot_be_done_is_refused(shared_site, flags, said):
    assert said in shared_site.profctl("trigger", "--pid", 1, *flags.split(), status=2).stderr


def test_a_window_takes_the_ring_unless_it_needs_kineto_and_has_each_event_once(shared_site, light):
    for options, expected in [
        ({}, "ring"),
        ({"shapes": True}, "kineto"),
        ({"memory": True}, "kineto"),
    ]:
        capture = shared_site.capture(light, active_iters=5, **options)
        calls = shared_site.counts(capture)
        assert capture.targets[0].recorder == expected
        assert (calls["aten::addmm"], calls["own"], calls["forward"]) == (5, 5, 5)
        helper = named(shared_site.spans(capture), "aten::erf")
        assert len({span["ts"] for span in helper}) == len(helper) >= 2
    calls = shared_site.counts(shared_site.capture(light, last_steps=12))  # those same steps
    assert calls["forward"] == 12 and not any("profd#" in name for name in calls)


def test_names_without_number_or_end_cost_no_other_name(shared_site, light):
    capture = shared_site.trigger(light, until=State.RECORDING, until_stopped=True)
    light.ask("names 20000")
    after_steps(shared_site, light, 2)
    shared_site.client.stop(capture.id)
    names = Counter(event.name for event in shared_site.trace(shared_site.result(capture)).spans())
    assert sum(count for name, count in names.items() if name.startswith("request ")) == 20_000
    assert names["x" * 1771 + "…"] == 1 and names["aten::addmm"] == names["own"] > 2


def test_it_goes_on_after_the_job_clears_torchs_callbacks(shared_site, light):
    light.ask("clear")
    after_steps(shared_site, light, 3)
    assert shared_site.counts(shared_site.capture(light, last_steps=2))["aten::addmm"] == 2


def test_a_forked_child_writes_nothing_to_its_parent_and_gets_its_own(shared_site, light):
    child = light.ask("fork")
    try:
        eventually(
            lambda: [p for p in shared_site.client.processes() if p.pid == child and p.step > 5]
        )
        own = shared_site.counts(shared_site.capture(child, last_steps=3))
        parents = shared_site.counts(
            shared_site.client.wait(shared_site.trigger(light, last_s=20).id)
        )
    finally:
        os.kill(child, signal.SIGKILL)
    assert own["aten::sinh"] == 3 and not own["aten::erf"]
    assert parents["aten::erf"] and not parents["aten::sinh"] + parents["aten::cosh"]


def test_a_job_that_cannot_answer_still_gives_its_past_steps_also_to_a_new_daemon(site):
    job = site.job("ring.light")
    after_steps(site, job, 5)
    site.kill_daemon()
    assert site.capture(job, last_steps=3).targets[0].steps == 3
    job.tell("hold")
    job.expect("holding")
    notes = eventually(
        lambda: [n for n in site.capture(job, last_steps=3).targets[0].notes if " s. " in n]
    )
    assert "has been in step" in notes[0]
    assert site.counts(site.capture(job, last_steps=3))["forward"] == 3


def test_a_dense_job_keeps_its_scopes_always_and_says_which_steps_have_operators(site):
    job = site.job("ring.dense")
    eventually(lambda: process(site, job).operator_share < 0.5)
    after_steps(site, job, 330)
    done = site.profctl("trigger", "--pid", job.pid, "--last", 300, "-o", "past.json")
    capture = site.client.capture("last")
    [target], calls = capture.targets, site.counts(capture)
    assert 0 < target.operator_steps < 150
    assert f"operators in {target.operator_steps} of them" in done.stdout
    assert calls["Optimizer.zero_grad#AdamW.zero_grad"] == 300
    assert calls["aten::mse_loss"] == target.operator_steps
    summary = site.json("summary", site.root / "past.json")
    assert sum(step["operators"] for step in summary["ranks"][0]["steps"]) == target.operator_steps
    assert f"{target.operator_steps} of the 300 steps" in summary["warnings"][0]
    assert summary["verdict"]["kind"] != "host-code"
    assert "% of the operators" in site.profctl("doctor", "--pid", job.pid).stdout

    bare = eventually(
        lambda: [c for c in [site.capture(job, last_steps=1)] if not c.targets[0].operator_steps]
    )
    compared = site.json("diff", capture.id, bare[0].id)
    assert compared["changes"] == [] and "forward" not in str(compared["phases"])
    assert "in B, the flight recorder has no step's operators" in str(compared["warnings"])

    before = job.ask("resources")
    long = site.capture(job, active_iters=250)
    sizes = [a.size for a in long.artifacts if a.kind == "ring"]
    assert long.targets[0].events * 32 > layout.SIZE and len(sizes) == 2
    assert (long.targets[0].operator_steps, site.counts(long)["aten::mse_loss"]) == (250, 250)
    assert job.ask("resources")["memory"] - before["memory"] < 20 << 20

    # With no daemon to copy it as it goes, a long window loses its start, and says so.
    lossy = site.trigger(job, until=State.RECORDING, active_iters=250)
    daemon = site.client.info().pid
    os.kill(daemon, signal.SIGSTOP)
    try:
        end = job.ask("step") + 260
        eventually(lambda: job.ask("step") > end)
    finally:
        os.kill(daemon, signal.SIGCONT)
    [target] = site.result(lossy, State.PARTIAL).targets
    assert target.reason_code == "not_held" and 50 < target.operator_steps < 250
    assert f"only {target.operator_steps} of the 250" in target.reason
    job.finish()


def test_a_dense_jobs_post_mortem_has_operators_of_whole_steps(site):
    job = site.job("ring.dense")
    eventually(lambda: process(site, job).operator_share < 0.1)
    job.process.send_signal(signal.SIGKILL)
    job.wait(-signal.SIGKILL)
    capture = site.client.capture(site.json("postmortem", "--pid", job.pid)["capture_id"])
    *whole, last = site.client.summary(capture.id).ranks[0].steps
    assert not last.finished and len(whole) >= 5
    assert site.counts(capture)["aten::mse_loss"] == sum(step.operators for step in whole) > 0


def test_a_burst_of_threads_and_a_long_step_lose_nothing(site):
    job = site.job("ring.light", "0.1")
    after_steps(site, job, 2)
    job.ask("burst")
    job.ask("slow 2")
    after_steps(site, job, 1)
    capture = site.client.wait(site.trigger(job, last_s=3).id)
    [steps] = [rank.steps for rank in site.client.summary(capture.id).ranks]
    assert [step.operators for step in steps if step.duration_ms > 1900] == [True]
    assert site.counts(capture)["forward"] == len(steps) and not capture.targets[0].notes

    job.ask("fail")
    eventually(lambda: not process(site, job).recorder)
    with pytest.raises(NoAgent, match="agent is off"):
        site.trigger(job, last_steps=1)
    job.finish()


def test_a_busy_server_has_operators_for_a_share_of_its_time_and_no_slow_step(site):
    job = site.job("ring.no_steps")
    eventually(lambda: process(site, job).operator_share < 0.5)
    capture = site.client.wait(site.trigger(job, last_s=3600).id)
    [target] = capture.targets
    assert target.step_source == "clock" and 0 < target.operator_steps < target.steps
    assert "Step " not in site.client.summary(capture.id).verdict.headline
    job.finish()


def test_scopes_in_a_hot_loop_are_left_to_captures(site):
    job = site.job("ring.hot_scopes")
    eventually(lambda: process(site, job).recorder_reason)
    assert "leaves out `agent.scope`" in site.profctl("doctor", "--pid", job.pid).stdout
    bare = site.capture(job, last_steps=3)
    assert any("too many" in note for note in bare.targets[0].notes)
    assert site.counts(site.capture(job, active_iters=2))["hot"] == 4000
    job.finish()


@pytest.mark.parametrize("ends_steps", ["pool", "main", "nobody"])
def test_a_servers_operators_are_recorded_on_whichever_thread_runs_them(site, ends_steps):
    job = site.job("ring.pool", ends_steps, env={"PROFD_RECORDER": "always"})
    window = site.capture(job, active_iters=12, recorder="ring")  # not the default on a GPU build
    past = site.capture(job, **({"last_s": 0.4} if ends_steps == "nobody" else {"last_steps": 12}))
    for capture in (window, past):
        trace = site.trace(capture)
        requests = [event for event in trace.spans(Kind.HOST) if event.name == "aten::relu"]
        assert len(requests) == 12 or (capture is past and ends_steps == "nobody" and requests)
        assert len({event.track.tid for event in requests} - {job.pid}) >= 4
        assert "No operators" not in site.client.summary(capture.id).verdict.headline
    if ends_steps == "nobody":
        assert (
            "--last 5s" in site.profctl("trigger", "--pid", job.pid, "--last", 3, status=1).stderr
        )
    job.finish()


def test_a_pools_arithmetic_is_placed_in_its_threads_and_not_where_the_main_one_waits(site):
    job = site.job("ring.busy_pool", env={"PROFD_RECORDER": "always"})
    summaries = [
        site.client.summary(site.capture(job, **{length: 2}).id)
        for length in ("duration_s", "last_s")
    ]
    window, past = (summary.verdict for summary in summaries)
    assert window.kind == past.kind == "compute-bound"
    assert "answer (" in past.where
    assert any("answer (" in line.where for line in summaries[0].lines[:1])
    job.finish()


def test_a_window_and_the_jobs_own_profiler_do_not_disturb_each_other(site):
    job = site.job("ring.own_profiler")
    for options in ({"active_iters": 9}, {"last_steps": 9}):
        capture = site.capture(job, **options)
        assert len(site.trace(capture).steps) == 9
        assert site.counts(capture)["aten::mse_loss"] == capture.targets[0].operator_steps
    assert set(job.ask("counts")) == {3}


def test_a_window_ends_once_the_only_thread_that_took_steps_has(site):
    job = site.job("ring.one_thread")
    capture = site.reach(site.trigger(job, until_stopped=True), State.RECORDING, steps=2)
    job.ask("end")
    assert site.result(capture, State.PARTIAL).targets[0].reason_code == "thread_ended"
    job.finish()


def test_an_exit_in_a_window_delivers_what_there_is(site):
    job = site.job("ring.light")
    capture = site.reach(site.trigger(job, active_iters=10**6), State.RECORDING, steps=2)
    job.finish()
    [target] = site.result(capture, State.PARTIAL).targets
    assert (target.reason_code, target.recorder) == ("process_exited", "ring")


BREAK = """
import sys, torch
from profd import agent
from profd.agent._recorders.ring import build, native
{}
agent.start()
print("ready", flush=True)
import select
while not select.select([0], [], [], 0.01)[0]:
    torch.ones(1).cos(), agent.step()
"""


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("import os; os.environ['PROFD_RECORDER'] = 'off'", "PROFD_RECORDER=off"),
        ("import os; os.environ['PROFD_RECORDER'] = 'yes'", "not auto, always or off"),
        ("build.LIBRARY = build.SOURCE", "cannot be loaded"),
        ("torch.__version__, sys.frozen = '2.99.0', True", "could not check torch 2.99"),
        ("native._USER_SCOPE = 300", "unknown way"),
        ("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 24,) * 2)", "ulimit -f"),
    ],
)
def test_without_it_captures_use_kineto_and_doctor_says_why(shared_site, change, said):
    job = shared_site.start([sys.executable, "-c", BREAK.format(change)], agent=False)
    job.expect("ready")
    eventually(lambda: job.pid in [each.pid for each in shared_site.client.processes()])
    capture = shared_site.capture(job, active_iters=2)
    assert (capture.targets[0].recorder, shared_site.counts(capture)["aten::cos"]) == ("kineto", 2)
    assert said in shared_site.profctl("doctor", "--pid", job.pid).stdout
    for options in ({"last_steps": 1}, {"recorder": "ring"}):
        with pytest.raises(NoAgent, match=said):
            shared_site.trigger(job, **options)
    job.finish()
