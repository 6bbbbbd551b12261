"""Planted leaks and steady jobs, side by side."""

import os
import signal
import sys

import pytest

from profd.client import Rule
from tests.support import leaks
from tests.support.site import eventually

QUICK = ("graphs", "views", "running_total", "cycles", "worker_cache", "sawtooth", "warm_up")


def check(site, pids):
    rates = {name: leaks.true_rate(site, name, pid) for name, pid in pids.items()}
    for name, found in leaks.explained(site, pids).items():
        named = [leak for process in found for leak in process.leaks]
        if name in leaks.STEADY:
            assert named == [] and found[0].growth_bytes_per_s is not None, name
            continue
        assert [(leak.kind, leak.holder) for leak in named] == [leaks.LEAKS[name]], found[0].finding
        [leak], line = named, leaks.line_of(name)
        assert leak.where.endswith(f"leaks.py:{line})") if line else leak.where == "", leak
        assert leak.bytes_per_step == pytest.approx(rates[name], rel=0.2), leak
        assert leak.bytes_per_step > 0.8 * leaks.BYTES_PER_STEP, leak
        assert (leak.pid == pids[name]) == (len(found) == 1)


@pytest.fixture(scope="module")
def pids(shared_site):
    server, pids = leaks.start(shared_site, QUICK)
    yield pids
    assert server.stderr == ""


def test_a_leak_gets_its_holder_line_and_rate_and_a_steady_job_gets_none(shared_site, pids):
    check(shared_site, pids)


def test_growth_is_a_finding_of_an_ordinary_trigger(shared_site, pids):
    for name, count in (("views", 1), ("worker_cache", 1), ("warm_up", 0), ("sawtooth", 0)):
        summary = shared_site.client.summary(shared_site.capture(pids[name], active_iters=3).id)
        found = [each for each in summary.findings if each.cause == "memory-growth"]
        assert len(found) == count, name
        assert all(f"profctl memory --pid {pids[name]}" in each.advice for each in found)


def test_the_command_shows_the_leak_and_the_time_that_is_left(shared_site, pids):
    answer = shared_site.json("memory", "--pid", pids["worker_cache"], "--duration", "1s")
    trainer, worker = answer["processes"]
    assert (trainer["role"], worker["role"], answer["leaks"][0]["pid"]) == (
        "trainer",
        "worker",
        worker["pid"],
    )
    assert 50 << 20 < worker["bytes"] < trainer["bytes"]  # it shares most of torch's pages
    room = trainer["limit_bytes"] - trainer["bytes"] - worker["bytes"]
    assert trainer["seconds_to_limit"] == pytest.approx(
        room / worker["growth_bytes_per_s"], rel=0.3
    )
    screen = shared_site.profctl("memory", "--pid", pids["graphs"], "--duration", "1s").stdout
    assert "Leak 1: self.history" in screen and "Where: Meter.record (" in screen
    assert "workers_bytes" in shared_site.profctl("steps", "--pid", pids["worker_cache"]).stdout


def test_a_rule_on_memory_explains_a_job_that_is_still_alive_once(shared_site, pids):
    client, pid = shared_site.client, pids["graphs"]
    rules = [Rule(pids=(pid,), memory_bytes=100 << 20), Rule(pids=(pid,), memory_share=0.999)]
    low, _ = reversed([client.add_rule(rule) for rule in reversed(rules)])
    [incident] = eventually(lambda: client.incidents(pid))
    assert (incident.kind, incident.rules) == ("memory", (low.id,))
    assert "self.history" in incident.finding and "Meter.record" in incident.where
    assert "It has reached" in shared_site.profctl("incidents").stdout
    client.memory(pid, duration_s=2)
    assert client.incidents(pid) == [incident]


def test_a_post_mortem_has_the_workers_memory(shared_site, pids):
    os.kill(pids["worker_cache"], signal.SIGKILL)
    [found] = eventually(lambda: shared_site.client.postmortems(pids["worker_cache"]))
    trainer = next(death for death in found.processes if death.role == "trainer")
    assert {gauge.name: gauge.value for gauge in trainer.gauges}["workers_bytes"] > 50 << 20


@pytest.mark.long
@pytest.mark.parametrize("names", [leaks.LEAKS, leaks.STEADY], ids=["leaks", "steady"])
def test_all_of_them(site, names):
    server, pids = leaks.start(site, names)
    check(site, pids)
    assert server.stderr == ""


@pytest.mark.long
def test_a_trainer_does_not_leak(site):
    site.client.info()
    job = site.job("activities.hugging_face", "1000", ready=False)
    eventually(lambda: any(p.step >= 40 for p in site.client.processes()))
    [found] = site.client.memory(job.pid, duration_s=20)  # longer than its evaluations
    assert found.leaks == () and found.tensors.optimizer >= 2 * found.tensors.gradients > 0


def test_it_works_across_hosts_and_says_why_it_cannot_look(cluster):
    host = cluster.host()
    code = "from profd import agent; agent.step(); input()"
    job = host.start([sys.executable, "-c", code], env={"PROFD_JOB": "bert"})
    eventually(lambda: [p.step for p in host.client.processes()] == [1])
    answer = cluster.home.json("memory", "--hosts", host.address, "--job", "bert")
    [found] = answer["processes"]
    assert (found["pid"], found["host"], answer["leaks"]) == (job.pid, host.address, [])
    assert found["bytes"] > 1 << 20 and "has not imported torch" in found["notes"][0]
