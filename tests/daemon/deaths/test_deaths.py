"""Real trainers that end in every way, and what the daemon keeps of them."""

import json
import os
import signal
import socket
import sys

import pytest

from profd.agent._shared.address import AGENT_SOCKET
from profd.client import Rule
from profd.model import State
from profd.trace import load
from tests.support.cluster import TORCHRUN, launch
from tests.support.kernel import needs_status
from tests.support.site import JOBS, eventually

pytestmark = needs_status


class Trainers:
    def __init__(self, site, agent=True):
        self.site, self.agent = site, agent
        site.client.info()
        env = {"PROFD_RECORDER": "always"}
        self.server = site.job("deaths.serve", agent=agent, cwd=site.root, env=env)

    def start(self, ending):
        self.server.tell(f"fork {ending}")
        pid = self.server.expect("ready")
        # A child hands over its recorder's memory a moment after its first step.
        processes = self.site.client.processes
        eventually(lambda: not self.agent or any(p.recorder for p in processes() if p.pid == pid))
        return pid

    def end(self, pid):
        (self.site.root / f"end-{pid}").touch()
        return self.server.expect("ended")

    def run(self, ending):
        """Its pid, its status and its stderr."""
        status = self.end(pid := self.start(ending))
        return pid, status, (self.site.root / f"stderr-{pid}").read_text()


@pytest.fixture(scope="module")
def site(shared_site):
    return shared_site


@pytest.fixture(scope="module")
def trainers(site):
    return Trainers(site)


@pytest.fixture(scope="module")
def without_agent(site):
    return Trainers(site, agent=False)


@pytest.mark.parametrize(
    ("ending", "status", "exception", "function"),
    [
        ("exception", 1, "ValueError: the batch is corrupt", "exception"),
        ("handled", 7, "ValueError: the batch is corrupt", "exception"),
        ("os_exit", 3, "", ""),
        ("segfault", -11, "", "Crashing.backward"),
    ],
)
def test_each_abnormal_end_leaves_a_post_mortem_and_is_unchanged(
    site, trainers, without_agent, ending, status, exception, function
):
    pid, *outcome = trainers.run(ending)
    assert outcome == list(without_agent.run(ending)[1:]) and outcome[0] == status
    answer = site.json("postmortem", "--pid", pid)
    [death] = answer["processes"]
    end = (None, -status) if status < 0 else (status, None)
    assert (death["pid"], death["exit_status"], death["signal"]) == (pid, *end)
    assert death["exception"] == exception and function.rpartition(".")[2] in death["where"]
    assert (death["where_age_s"] is None) == bool(exception)
    assert death["step"] > 30 and death["steps"][-1]["step"] == death["step"] - 1
    assert death["memory"][-1]["bytes"] > 1 << 20 and death["threads"][0]["thread"]["training"]
    assert site.client.capture(answer["capture_id"]).targets[0].last_step == death["step"]
    if ending == "segfault":
        assert death["operators"] == [
            "autograd::engine::evaluate_function: CrashingBackward",
            "CrashingBackward",
        ]
    if exception:
        assert death["first_exception"] == "KeyError: 'label'"


def test_a_kill_is_an_event_and_an_incident_and_commands_point_to_it(site, trainers):
    pid = trainers.start("wait_in_scope")
    events = site.client.events()
    incidents = site.client.follow_rule(Rule(pids=(pid,), hang_s=600))
    (site.root / f"end-{pid}").touch()
    trainers.server.expect("waiting")
    os.kill(pid, signal.SIGKILL)
    assert trainers.server.expect("ended") == -9
    [incident] = incidents
    event = next(event for event in events if event.kind.startswith("death."))
    assert (incident.kind, event.kind, event.pid) == ("death", "death.signal", pid)
    screen = site.profctl("postmortem", incident.postmortem_id).stdout
    assert f"Pid {pid} was killed by SIGKILL" in screen and "Open:   validation" in screen
    assert "before the end" in screen and len(screen.splitlines()) <= 24
    assert f"profctl postmortem {incident.postmortem_id}" in site.profctl("incidents").stdout
    assert incident.postmortem_id in site.profctl("postmortem").stdout
    for command in (["trigger"], ["stacks"], ["watch"], ["trigger", "--sample"]):
        error = site.profctl(*command, "--pid", pid, status=1).stderr
        assert f"profctl postmortem --pid {pid}" in error
    assert f"profctl postmortem --pid {pid}" in site.profctl("steps", "--pid", pid).stderr


def test_a_clean_exit_stores_nothing_and_nor_do_helpers_that_are_ended(site, trainers):
    before = site.client.postmortems(), site.client.captures()
    assert [trainers.run(ending)[1] for ending in ("clean", "pool")] == [0, 0]
    assert (site.client.postmortems(), site.client.captures()) == before
    error = site.profctl("postmortem", "--pid", trainers.server.pid + 10**6, status=1).stderr
    assert "A clean exit leaves none" in error


def test_a_loader_workers_death_is_tied_to_its_trainer(site, trainers):
    pid, status, _ = trainers.run("worker")
    answer = site.json("postmortem", "--pid", pid)
    worker, trainer = answer["processes"]
    assert (worker["role"], worker["signal"], worker["ancestors"][0]) == ("worker", 9, pid)
    assert (trainer["pid"], trainer["exit_status"]) == (pid, status)
    assert f"Its trainer, pid {pid}, then raised RuntimeError" in answer["finding"]
    assert answer["capture_id"] == trainer["capture_id"] != ""


@pytest.mark.recorders("ring", "kineto")
def test_a_window_that_was_open_keeps_what_the_ring_has(site, trainers):
    pid = trainers.start("clean")
    capture = site.reach(site.trigger(pid, until_stopped=True), State.RECORDING, steps=3)
    os.kill(pid, signal.SIGKILL)
    trainers.server.expect("ended")
    [target] = site.result(capture, State.PARTIAL).targets
    assert target.reason_code == "process_exited" and target.first_step >= 30
    assert site.counts(capture)["aten::mse_loss"] == target.steps >= 3


def test_torchruns_restarts_are_kept_apart(site):
    site.client.info()
    flags = ["--standalone", "--nproc-per-node=2", "--max-restarts=1", "--local-addr=127.0.0.1"]
    command = [*TORCHRUN, *flags, JOBS / "deaths.py", "restarted"]
    launcher = launch(site, command, MEETING=str(site.root / "meeting"))
    assert launcher.process.wait(120) == 1
    last = site.json("postmortem", "--pid", launcher.pid)
    [earlier] = last["earlier"]
    first = site.json("postmortem", earlier)
    assert (first["culprits"], first["kind"]) == ([1], "exception")
    assert (last["culprits"], last["kind"]) == ([0], "signal")
    assert [(p["rank"], p["restart"]) for p in first["processes"]] == [(1, 0), (0, 0)]
    assert [p["role"] for p in last["processes"]] == ["trainer", "trainer", "launcher"]


RANK = """
import sys, time
from profd import agent
agent.step()
print("ready", flush=True)
raise RuntimeError(input())
"""


def test_the_first_to_fail_is_found_across_hosts(cluster):
    hosts = [cluster.host(), cluster.host()]
    env = {"PROFD_JOB": "bert", "WORLD_SIZE": "2"}
    ranks = [
        host.start([sys.executable, "-c", RANK], env={**env, "RANK": str(rank)})
        for rank, host in enumerate(hosts)
    ]
    eventually(lambda: all([p.step for p in host.client.processes()] == [1] for host in hosts))
    for rank, error in zip(ranks, ("/gloo/transport/: closed by peer", "NaN"), strict=True):
        rank.tell(error)
        rank.process.wait()
    flags = ("--hosts", ",".join(host.address for host in hosts))
    answer = cluster.home.json("postmortem", *flags, "--job", "bert")
    assert answer["culprits"] == [1] and answer["earlier"] == []
    assert [p["host"] for p in answer["processes"]] == [host.address for host in reversed(hosts)]
    [part] = hosts[1].client.postmortems()
    assert cluster.home.json("postmortem", part.id, *flags)["finding"] == answer["finding"]


def test_last_says_which_capture_it_is_and_points_to_a_newer_death(site, trainers, monkeypatch):
    capture = site.capture(captured := trainers.start("clean"), last_steps=2)
    trainers.end(captured)
    said = f'"last" is capture {capture.id}, of pid {captured}'
    error = site.profctl("show", "last").stderr
    assert said in error and "postmortem" not in error
    [postmortem] = site.client.postmortems(trainers.run("segfault")[0])
    monkeypatch.setattr(os, "environ", site.env)
    assert said in (warning := load("last").warnings[0]) and postmortem.id in warning
    for command in ("open", "rm"):
        error = site.profctl(command, "last", env={"BROWSER": "true"}).stderr
        assert said in error and f"has died: profctl postmortem {postmortem.id}" in error


def test_a_job_hands_over_all_that_a_post_mortem_needs_without_being_asked(site):
    """It may die before it has read a request."""
    directory = site.root / "silent"
    directory.mkdir(0o700)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(directory / AGENT_SOCKET))
        listener.listen()
        listener.settimeout(60)
        env = {"PROFD_DIR": str(directory)}
        server = site.job("deaths.serve", fresh=True, cwd=site.root, env=env)
        with listener.accept()[0]:
            server.tell("fork clean")
            with listener.accept()[0] as child, child.makefile() as lines:
                kinds = []
                for message in map(json.loads, lines):
                    kinds += message
                    if message.get("status", {}).get("recorder"):
                        break
    (site.root / f"end-{server.expect('ready')}").touch()
    assert server.expect("ended") == 0
    assert kinds[:2] == ["hello", "exit_note"] and "ring" in kinds
