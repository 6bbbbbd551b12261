"""steps, top, watch, incidents and stacks, as a user runs them."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import urllib.request

import pytest

from profd.model import Rule
from tests.support.cluster import SLOW_LOOP, Cluster
from tests.support.fake_agent import FakeAgent
from tests.support.site import PROFCTL, eventually


@pytest.fixture(scope="module")
def job(shared_site):
    return shared_site.job("stalls.planted")


@pytest.fixture
def cluster():
    with Cluster(tls=False) as made:
        yield made


def test_steps_shows_percentiles_a_plot_and_the_slowest(shared_site, job):
    step = job.ask("plant upload_checkpoint")
    eventually(lambda: job.ask("step") > step + 3)
    text = shared_site.profctl("steps", "--pid", job.pid).stdout
    assert "p99" in text and "█" in text and f"{step}  " in text.partition("Slowest")[2]
    found = shared_site.json("steps", "--pid", job.pid, "--last", 3)
    assert len(found["steps"]) == found["processes"][0]["count"] == 3
    assert {"step", "duration_ms", "data_wait_ms", "gc_ms"} <= set(found["steps"][0])


def test_top_prints_once_in_a_pipe_and_is_live_in_a_terminal(shared_site, job):
    assert "stepping" in shared_site.profctl("top").stdout
    assert "of the job 'other'" in shared_site.profctl("top", "--job", "other").stdout
    [process] = shared_site.json("top")["processes"]
    assert process["longest_step_ms"] >= process["step_ms"] > 0
    ours, theirs = pty.openpty()
    command = [*PROFCTL, "top", "--interval", "200ms"]
    with subprocess.Popen(command, env=shared_site.env, stdout=theirs) as top:
        screen = b""
        while screen.count(str(job.pid).encode()) < 3:
            screen += os.read(ours, 4096)
        top.send_signal(signal.SIGINT)
        while not screen.endswith(b"\x1b[?25h\x1b[?1049l"):
            screen += os.read(ours, 4096)
    assert top.returncode == 0
    os.close(ours), os.close(theirs)


def test_watch_prints_incidents_and_its_rule_goes_with_it(shared_site, job):
    watch = shared_site.start([*PROFCTL, "watch", "--pid", str(job.pid)], agent=False)
    eventually(lambda: "Watching pid" in watch.stderr)
    step = job.ask("plant upload_checkpoint 5")
    while "upload_checkpoint" not in watch._lines.get(timeout=60):
        pass
    watch.kill()
    eventually(lambda: not shared_site.client.rules())
    assert f"Step {step} took" in shared_site.profctl("incidents", "--stacks").stdout
    found = shared_site.json("incidents", "--pid", job.pid)["incidents"]
    [incident] = [each for each in found if each["step"] == step]
    assert (incident["pid"], incident["kind"]) == (job.pid, "slow")
    assert shared_site.json("incidents", "--job", "another")["incidents"] == []


def test_detached_rules_are_listed_and_removed(shared_site, job):
    flags = ("--pid", job.pid, "--slow", "500ms", "--hang", "1m", "--capture", 2, "--detach")
    rule = shared_site.profctl("watch", *flags, "--cooldown", "2m").stdout.strip()
    listed = shared_site.profctl("watch", "--list").stdout
    assert "500.0 ms and hangs of 60 s" in listed and "120 s apart" in listed
    assert shared_site.json("watch", "--remove", rule) == {"rules": []}
    other = shared_site.profctl("watch", *flags).stdout.strip()
    done = shared_site.profctl("watch", "--remove", rule, "--remove", other, status=1)
    assert f"no rule '{rule}'" in done.stderr and not shared_site.client.rules()


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--slow 3", "like 3x or 500ms"),
        ("--slow 0.5x", "above 1"),
        ("--slow nanx", "above 1"),
        ("--hang 0", "from 1 s"),
        ("--hang 5s --capture 2", "Add --slow"),
        ("--slow 2x --cooldown 0", "limit --capture"),
        ("--list --slow 2x", "Leave the other flags out"),
    ],
)
def test_a_rule_that_makes_no_sense_is_refused(shared_site, flags, advice):
    assert advice in shared_site.profctl("watch", *flags.split(), status=2).stderr


def test_a_rule_in_the_configuration_covers_jobs_that_start_later(site):
    (site.root / "config.toml").write_text('[[rules]]\njob = "mine"\nslow = "300ms"\n')
    assert "configuration" in site.profctl("watch", "--remove", "config-1", status=2).stderr
    command = [sys.executable, "-c", SLOW_LOOP]
    site.start(command)
    mine = site.start(command, env={"PROFD_JOB": "mine"})
    eventually(lambda: len(site.client.incidents()) > 1)
    mine.kill()
    site.stop_daemon()
    assert {incident["pid"] for incident in site.json("incidents")["incidents"]} == {mine.pid}
    (site.root / "config.toml").write_text('[[rules]]\nslow = "fast"\n')
    assert "Rule 1 in" in site.profctl("incidents").stderr
    (site.root / "config.toml").write_text("")


def test_a_watch_ends_with_its_process_and_a_launchers_pid_finds_its_incidents(site):
    shell = site.start(["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", SLOW_LOOP])
    eventually(lambda: [process for process in site.client.processes() if process.step])
    watch = site.start([*PROFCTL, "watch", "--pid", str(shell.pid), "--json"], agent=False)
    incident = json.loads(watch._lines.get(timeout=60))
    shell.kill()
    assert watch.process.wait(60) == 0 and "is over" in watch.stderr
    assert site.json("incidents", "--pid", shell.pid)["incidents"][0] == incident


def test_stacks_top_and_metrics_reach_another_host(cluster):
    host = cluster.host("--metrics", 0)
    host.client.add_rule(Rule(slow_s=0.3))
    job = host.start([sys.executable, "-c", SLOW_LOOP], env={"RANK": "0", "WORLD_SIZE": "2"})
    eventually(host.client.incidents)
    [process] = cluster.home.json("top", "--hosts", host.address)["processes"]
    assert process["pid"] == job.pid and process["longest_step_ms"] >= 400
    there, missing = cluster.home.json("stacks", "--hosts", host.address, status=3)["processes"]
    assert (there["source"], there["threads"][0]["frames"][0]["file"]) == ("agent", "<string>")
    assert (missing["rank"], missing["threads"]) == (1, []) and missing["problem"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{host.client.info().metrics}/metrics") as page:
        values = dict(line.rsplit(" ", 1) for line in page.read().decode().splitlines())
    assert float(values['profd_incidents_total{kind="slow"}']) >= 1
    labels = f'{{job_name="",pid="{job.pid}",rank="0"}}'
    assert float(values[f"profd_process_longest_step_seconds{labels}"]) >= 0.4


def test_an_agent_cannot_flood_the_store_or_report_as_another_process(site):
    site.client.info()
    with FakeAgent(site.settings.agent_socket) as agent:
        for number in range(1, 601):
            incident = {
                "kind": "slow",
                "pid": 1,
                "time": 1e300,
                "step": number,
                "where": "x" * 1500,
            }
            agent.send(caught={"number": number, "incident": incident})
        agent.send(status={**agent.status, "refusal": "done"})
        while agent.serve("filed")["number"] < 200:
            pass
        incidents = site.client.incidents()
    assert 200 <= len(incidents) <= 400  # a new minute may have begun
    assert {(incident.pid, len(incident.where)) for incident in incidents} == {(os.getpid(), 1000)}


def test_stacks_shows_every_thread_but_the_agents_and_escapes_names(shared_site, job):
    text = shared_site.profctl("stacks", "--pid", job.pid).stdout
    assert "only a snapshot" in text and "up\\x1bloader" in text and "planted (" in text
    [process] = shared_site.json("stacks", "--pid", job.pid)["processes"]
    assert [(t["name"], t["training"]) for t in process["threads"]] == [
        ("MainThread", True),
        ("up\x1bloader", False),
    ]


def test_stacks_reads_a_process_with_no_agent(site):
    code = "def nap():\n print('ready', flush=True); input()\nnap()"
    job = site.start([sys.executable, "-c", code], agent=False)
    job.expect("ready")
    assert "nap (<string>:2)" in site.profctl("stacks", "--pid", job.pid).stdout
    other = site.start(["sleep", "600"], agent=False)
    assert "no Python" in site.profctl("stacks", "--pid", other.pid, status=1).stderr


def test_a_deadlock_of_two_ranks_is_explained_also_with_the_gil_held(site):
    ranks = site.ranks("stalls.deadlock", env={"PROFD_JOB": "pair"}, fresh=True)
    eventually(lambda: len([p for p in site.client.processes() if p.step]) == 2)
    for how, culprit, source in (("python", 1, "agent"), ("c", 0, "py-spy")):
        if how == "c":
            site.profctl("watch", "--hang", "1s", "--detach")
        ranks[culprit].tell(how)
        ranks[culprit].expect("stalled")
        eventually(lambda: all(p.stalled or p.stale for p in site.client.processes()))
        found = site.json("stacks", "--job", "pair")
        assert found["differs"] == [{"pid": ranks[culprit].pid, "rank": culprit}]
        # The group is named once the collective has lasted a second.
        assert re.search(
            r"all_reduce (in|#\d+ of the default group, at) deadlock \(", found["finding"]
        )
        process = found["processes"][culprit]
        assert process["source"] == source
        assert f"stuck_in_{how}" in [frame["function"] for frame in process["threads"][0]["frames"]]
        if how == "python":
            ranks[culprit].tell("resume")
            ranks[culprit].expect("python")
    assert "GIL held in stuck_in_c (" in found["finding"]
    [silent] = eventually(lambda: site.client.incidents(ranks[0].pid))
    assert silent.kind == "hang" and "holding the GIL" in silent.note
    done = site.profctl("trigger", "--pid", ranks[0].pid, "--pa", 1, "--timeout", 1, status=1)
    assert "py-spy sees it in stuck_in_c (" in done.stderr
    for _ in ("with the daemon that knew it", "with one that has never heard from it"):
        advice = site.profctl("doctor", "--pid", ranks[0].pid, status=1).stdout
        assert f"profctl stacks --pid {ranks[0].pid}" in advice and "the GIL" in advice
        site.stop_daemon()
