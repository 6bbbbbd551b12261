"""Real jobs, live and ended, under daemons that are killed or short of disk."""

import signal
import time

import pytest

from profd.model import Selector
from tests.daemon.captures.test_recovery import fill, small_disk  # noqa: F401
from tests.support.cluster import TORCHRUN, launch
from tests.support.planted import unpacked
from tests.support.site import JOBS, eventually


def run_of(site, job, seconds=0):
    """Once it has that much of steps."""

    def ready():
        time.sleep(0.3)
        runs = site.client.history(job.pid, buckets=100, lines=True)
        return [run for run in runs if run.last_step_at - run.first_step_at >= seconds]

    return eventually(ready)[0]


def words(done):
    return " ".join((done.stdout + done.stderr).split())


def test_a_rank_that_falls_behind_is_found_with_its_line(site):
    events = site.client.events()
    ranks = site.ranks("paces.ddp", env={"PROFD_JOB": "bert"})
    run_of(site, ranks[1], seconds=12)
    ranks[1].ask("slow")
    moment, step = time.time(), ranks[1].ask("step")
    eventually(lambda: time.sleep(1) or site.client.history(ranks[1].pid)[0].changes)

    waiting, late = site.json("history", "--job", "bert")["runs"]
    [change] = late["changes"]
    assert change["where"].startswith("audit (") and change["cause"] == "blocking-call"
    assert abs(change["at"] - moment) < 5 and abs(change["step"] - step) < 250
    assert change["after_ms"] - change["before_ms"] > 7 and late["ended"] is None
    assert all((c["rank"], c["where"]) == (1, change["where"]) for c in waiting["changes"])
    [incident] = site.client.incidents()
    assert (incident.kind, incident.rank, incident.where) == ("change", 1, change["where"])
    assert next(event for event in events if event.kind == "incident.change").pid == ranks[1].pid
    screen = words(site.profctl("history", "--job", "bert", "-o", "history.html"))
    assert "1. Slower since" in screen and "█" in screen and "Where: audit (" in screen
    assert "time.sleep(0.015)" in str(list(unpacked((site.root / "history.html").read_bytes())))

    assert "Slower since" in site.client.goodput(ranks[1].pid)[0].note
    first, *others = site.client.summary(site.capture(ranks[1], active_iters=40).id).findings
    assert first.headline.startswith("New: audit") and "Slower since" in first.evidence[0]
    assert any("work (" in each.where and each.saves_ms > first.saves_ms for each in others)

    periods = f"{late['id']}@..{moment - 2:.0f}", f"{late['id']}@{moment + 3:.0f}.."
    diff = site.json("diff", *periods, "--fail-if-slower", "5%", "-o", "diff.html", status=4)
    assert diff["lines"][0]["where"] == change["where"] and diff["step"]["significance"] == "change"
    assert "B is faster" in site.profctl("diff", *periods[::-1]).stdout


@pytest.mark.sim
def test_a_device_that_takes_longer_is_named_and_no_line_is_blamed(sim_site):
    sim_site.client.info()
    job = sim_site.job("paces.on_device")
    run = run_of(sim_site, job, seconds=16)
    assert any(gauge.name == "device_idle_ratio" for gauge in run.buckets[-1].gauges)
    job.ask("slow")
    [change] = eventually(lambda: time.sleep(1) or sim_site.client.history(job.pid)[0].changes)
    assert (change.cause, change.where, change.kind) == ("device", "", "slower")


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_ended_run_still_answers_and_outlives_its_daemon(site, is_killed):
    site.client.info()
    job = site.job("paces.alone", env={"PROFD_JOB": "a 'job' <b>"})
    live, steps = run_of(site, job, seconds=1), job.ask("step")
    assert site.json("goodput", live.id)["processes"][0]["ended"] is None
    if is_killed:
        job.process.send_signal(signal.SIGKILL)
        job.process.wait()
    else:
        job.finish()
    [run] = site.client.history(job.pid)
    site.kill_daemon()

    assert [run] == site.client.history(Selector(jobs=(run.id[:8],))) and run.id == live.id
    assert run.steps >= steps and run.started < run.last_step_at <= run.ended and not run.note
    [goodput] = site.json("goodput", "--pid", job.pid)["processes"]
    assert goodput["ended"] == run.ended and "training" in str(goodput["activities"])
    last = site.json("steps", "--job", run.job)["steps"][-1]
    assert last["step"] == run.steps - 1 and last["duration_ms"] > 20
    assert last["data_wait_ms"] is None
    assert f"Process {job.pid} ended at" in words(site.profctl("steps", run.id))
    assert run.id in site.profctl("history").stdout


def test_a_killed_daemon_loses_no_step_and_the_gap_is_shown(site):
    site.client.info()
    job = site.job("paces.alone")
    before = run_of(site, job, seconds=1)
    site.kill_daemon()
    run = run_of(site, job, seconds=before.last_step_at - before.first_step_at + 2)
    assert run.id == before.id and len(run.gaps) == 1
    assert sum(bucket.steps for bucket in run.buckets) == run.steps - 1
    seconds = sum(line.seconds for bucket in run.buckets for line in bucket.lines)
    assert seconds == pytest.approx(run.last_step_at - run.first_step_at, rel=0.01)
    assert any(gauge.name == "memory_bytes" for gauge in run.buckets[-1].gauges)
    site.kill_daemon()
    job.finish()
    screen = words(site.profctl("history", run.id))
    assert "No daemon was following it" in screen and "No daemon saw its end" in screen


def test_a_full_disk_loses_nothing_once_there_is_room(site, small_disk):  # noqa: F811
    site.env["PROFD_STORE"] = str(small_disk / "store")
    site.client.info()
    fill(small_disk, leaving=0)
    job = site.job("paces.alone")
    run_of(site, job, seconds=1)
    job.finish()
    [held] = site.client.history(buckets=10)
    assert "cannot be written" in held.note and held.ended and held.buckets
    (small_disk / "ballast").unlink()
    site.stop_daemon()
    [stored] = site.client.history(buckets=10)
    assert (stored.steps, stored.note, stored.gaps) == (held.steps, "", ())


def test_the_attempts_of_a_torchrun_job_are_one_story_and_secrets_are_masked(site):
    site.client.info()
    command = [*TORCHRUN, "--max-restarts=1", "--rdzv-backend=c10d", "--rdzv-id=bert"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", JOBS / "paces.py"]
    launcher = launch(site, [*command, "fails_once", "--password=hunter2hunter2"])
    assert launcher.process.wait(120) == 0
    first, second = site.client.history(launcher.pid)
    assert (first.attempt, second.attempt, first.story) == (1, 2, second.story)
    assert second.lost_s == second.first_step_at - first.last_step_at > 0
    assert "Restart: Attempt 2" in words(site.profctl("history", "--job", "torchrun-bert"))
    files = list(site.settings.store.glob("history/*"))
    assert len(files) == 2 and not any(b"hunter2" in file.read_bytes() for file in files)


def test_ranks_on_several_hosts_are_one_job(cluster):
    hosts = [cluster.host() for _ in range(2)]
    env = {"PROFD_JOB": "sim", "WORLD_SIZE": "2"}
    jobs = [h.job("paces.alone", env={**env, "RANK": str(n)}) for n, h in enumerate(hosts)]
    where = "--hosts", ",".join(host.address for host in hosts), "--job", "sim"
    list(map(run_of, hosts, jobs))
    runs = cluster.home.json("history", *where)["runs"]
    assert [(run["rank"], run["host"]) for run in runs] == list(enumerate(where[1].split(",")))
    assert runs[0]["story"] == runs[1]["story"] and all(run["buckets"] for run in runs)
    for job in jobs:
        job.finish()
    eventually(lambda: all(host.client.history()[0].ended for host in hosts))
    assert [each["rank"] for each in cluster.home.json("goodput", *where)["processes"]] == [0, 1]


def test_wrong_input_gets_a_clear_error(site):
    for arguments, status, message in (
        (("history", "1234"), 2, "no run's id"),
        (("history", "--since", "25:61"), 2, "is no time"),
        (("history", "run-ab", "--pid", 1), 2, "one process"),
        (("history", "-o", "page.html"), 2, "needs one job"),
        (("history", "--pid", 1), 1, "no history"),
        (("diff", "run-ab@1h..2h", "run-ab"), 2, "ends before it begins"),
        (("diff", "run-ab", "last"), 2, "only with a run"),
        (("diff", "run-ab", "run-cd"), 1, "has no steps"),
    ):
        assert message in site.profctl(*arguments, status=status).stderr
