"""The events that are always on: what they say of a simulated device, and what they leave alone."""

import time

import pytest

from profd.model import Selector
from tests.support.site import eventually

pytestmark = pytest.mark.sim
IDLE, STEP = "device_idle_ratio", "device_step_seconds"


@pytest.fixture
def site(sim_site):
    return sim_site


def followed(site, program, *args, **options):
    """A job whose device profd has begun to time."""
    site.client.info()
    job = site.job(f"device_events.{program}", *args, **options)
    eventually(lambda: IDLE in gauges(site, job))
    return job


def gauges(site, job):
    [process] = site.client.processes(Selector(pids=(job.pid,)))
    return {gauge.name: gauge.value for gauge in process.gauges}


def take_steps(job, count):
    """Returns their numbers, and the truth: their mean length, and the device's idle share."""
    before, first = job.ask("truth"), job.ask("step")
    eventually(lambda: job.ask("step") >= first + count)
    after, last = job.ask("truth"), job.ask("step")
    length = after["time"] - before["time"]
    idle = 1 - (after["busy_s"] - before["busy_s"]) / length
    return range(first, last), length / (last - first), idle


def device_rows(site, job, numbers):
    eventually(lambda: job.ask("step") > numbers.stop + 12)  # the device has run them by then
    return [row for row in site.json("steps", "--pid", job.pid)["steps"] if row["step"] in numbers]


def past(site, job):
    return site.json("summary", site.json("trigger", "--pid", job.pid, "--last", "2s")["id"])


@pytest.mark.parametrize(
    "program",
    [("waits", "plainly"), ("waits", "own stream"), ("waits", "two devices"), ("replays",)],
)
def test_steps_have_the_devices_time_and_idle_share(site, program):
    job = followed(site, *program)
    numbers, step_s, idle = take_steps(job, 30)
    rows = device_rows(site, job, numbers)
    length = sum(row[STEP] for row in rows)
    assert length / len(rows) == pytest.approx(step_s, rel=0.1)
    assert 0.3 < idle < 0.9
    assert sum(row[IDLE] * row[STEP] for row in rows) / length == pytest.approx(idle, abs=0.05)
    assert "GPU idle" in site.profctl("steps", "--pid", job.pid).stdout
    job.finish()


def test_past_steps_name_what_the_device_waits_for(site):
    job = followed(site, "waits", "plainly")
    _, step_s, idle = take_steps(job, 30)
    [finding, *_] = past(site, job)["findings"]
    assert (finding["cause"], finding["where"].split()[0]) == ("blocking-call", "post_metrics")
    assert finding["saves_ms"] / 1e3 <= 1.25 * idle * step_s


def test_a_job_with_no_steps_is_followed_on_its_main_thread(site):
    site.client.info()
    job = site.job("device_events.generates")
    take_steps(job, 30)
    eventually(lambda: "from events" in " ".join(past(site, job)["verdict"]["evidence"]))
    assert past(site, job)["findings"][0]["where"].startswith("post_metrics")


def test_what_the_queue_hides_is_no_finding_no_incident_and_no_loss(site):
    job = followed(site, "runs_ahead")
    take_steps(job, 20)
    site.profctl("watch", "--pid", job.pid, "--slow", "3x", "--detach")
    [before] = site.client.goodput(Selector(pids=(job.pid,)))
    numbers, *_ = take_steps(job, 50)
    [after] = site.client.goodput(Selector(pids=(job.pid,)))
    trained = [
        sum(a.seconds for a in g.activities if a.kind == "training") for g in (before, after)
    ]
    assert trained[1] - trained[0] > 0.85 * (after.wall_s - before.wall_s)

    summary = past(site, job)
    assert not summary["findings"] and "device is the limit" in summary["verdict"]["headline"]
    assert "without --last" in summary["verdict"]["advice"]
    rows = device_rows(site, job, numbers)
    assert max(row["duration_ms"] for row in rows) > 4e3 * rows[0][STEP]  # the host's wait
    assert not [each for each in site.client.incidents() if each.duration_ms > 4e3 * rows[0][STEP]]

    job.ask("slow 15")
    slow = 4e3 * rows[0][STEP]
    [first, *_] = eventually(lambda: [i for i in site.client.incidents() if i.duration_ms > slow])
    assert not first.where and "device took the extra time" in first.note


def test_past_steps_name_a_rank_whose_device_or_host_is_late(site):
    site.client.info()
    ranks = site.ranks("device_events.data_parallel")
    eventually(lambda: all(IDLE in gauges(site, job) for job in ranks))

    def first_finding():
        take_steps(ranks[0], 30)
        both = [word for job in ranks for word in ("--pid", job.pid)]
        taken = site.json("trigger", *both, "--last", 20)
        found = site.json("summary", taken["id"])["findings"]
        return next((each for each in found if each["cause"] != "busy-cores"), None)

    ranks[1].ask("slow 2")
    assert (found := first_finding())["rank"] == 1 and "device is slower" in found["headline"]
    ranks[1].ask("slow 1"), ranks[0].ask("post 0.05")
    assert (found := first_finding())["rank"] == 0 and found["where"].startswith("post_metrics")


def test_they_add_no_context_no_wait_and_no_call_on_a_device_that_only_holds_a_tensor(site):
    job = followed(site, "with_stray_tensor")
    job.ask("log"), (syncs := job.ask("syncs"))
    take_steps(job, 60)
    calls = job.ask("calls")
    assert ["cudaEventRecordWithFlags", 1, True] in calls
    assert {device for _, device, _ in calls} == {1}
    assert (job.ask("contexts"), job.ask("syncs")) == ([0, 1], syncs)

    seen = job.ask("profile")
    assert "cudaLaunchKernel" in seen and not [name for name in seen if "Event" in name]
    assert job.ask("fail") == "CUDA error: device-side assert triggered"


def test_without_the_flight_recorder_there_are_none(site):
    job = site.job("device_events.with_stray_tensor", env={"PROFD_RECORDER": "off"})
    job.ask("log")
    eventually(lambda: "device_allocated_bytes" in gauges(site, job))
    take_steps(job, 40)
    assert not [name for name, *_ in job.ask("calls") if "Event" in name]
    assert IDLE not in gauges(site, job)


def test_they_cause_no_graph_break_and_no_recompile(site):
    alone = site.job("device_events.compiles", agent=False)
    job = followed(site, "compiles")
    deadline = time.monotonic() + 1  # in which the agent has put its probes in
    eventually(lambda: job.ask("step") and time.monotonic() > deadline)
    assert job.ask("compilations") == alone.ask("compilations")
    job.finish()
