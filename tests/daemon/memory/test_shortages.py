"""Jobs that use up something other than memory, side by side with steady ones."""

import os
import signal

import pytest

from profd.client import diagnose_death
from tests.support import leaks
from tests.support.cluster import needs_root
from tests.support.site import eventually

# The resource, its gain in a step, its holder, and what the finding calls the new ones.
TRUTH = {
    "batches": ("descriptors", 1, "seen", "tensors in shared memory"),
    "in_worker": ("descriptors", 1, "", "files such as /"),
    "sockets": ("descriptors", 1, "clients", "sockets"),
    "threads": ("threads", 1 / 8, "", "run `upload`"),
    "zombies": ("children", 1 / 10, "", "zombies of `true`"),
    "commands": ("children", 1 / 15, "monitors", "`sleep 100`"),
    "pools": ("children", 1 / 30, "kept", "forks of itself"),
    "mappings": ("mappings", 4, "pages", "files such as /dev/zero"),
    "shared": ("shared_memory", 68 << 10, "outputs", "tensors in shared memory"),
}
QUICK = ("batches", "in_worker", "threads", "zombies", "epochs")


def start(site, names, steps):
    return leaks.start(site, names, steps, module="shortages")[1]


def check(site, pids, duration_s=3):
    for name, found in leaks.explained(site, pids, duration_s=duration_s).items():
        named = [leak for process in found for leak in process.leaks]
        if name not in TRUTH:
            assert named == [] and found[0].first_limit in ("", "memory"), found[0].finding
            continue
        resource, rate, holder, words = TRUTH[name]
        assert resource in [each.kind for each in named], (name, found[0].finding, found[0].notes)
        [leak] = [each for each in named if each.kind == resource]
        assert leak.holder == holder and words in leak.description, leak
        assert (leak.count_per_step or leak.bytes_per_step) == pytest.approx(rate, rel=0.2), leak
        line = f"shortages.py:{leaks.line_of(name, 'shortages')})"
        # The file has two lines that start commands, and nothing tells which makes the zombies.
        assert line in (leak.description if name == "zombies" else leak.where), leak
        assert (leak.pid == pids[name]) == (name != "in_worker")


@pytest.fixture(scope="module")
def pids(shared_site):
    return start(shared_site, QUICK, steps=240)


def test_each_leak_gets_its_kind_holder_line_and_rate_and_a_steady_job_gets_none(shared_site, pids):
    check(shared_site, pids, duration_s=0.5)


def test_the_time_left_is_that_of_the_first_limit(shared_site, pids):
    answer = shared_site.json("memory", "--pid", pids["batches"], "--duration", "0.5s")
    trainer, leak = answer["processes"][0], answer["leaks"][0]
    [files] = [each for each in trainer["resources"] if each["resource"] == "descriptors"]
    assert trainer["first_limit"] == leak["kind"] == "descriptors" and leak["holder"] == "seen"
    assert "of 4,000 (ulimit -n)" in trainer["finding"]
    left_s = (4000 - files["used"][0]) / leak["count_per_s"]
    assert trainer["seconds_to_limit"] == pytest.approx(left_s, rel=0.1)


def test_a_post_mortem_names_the_limit_that_the_job_had_lowered(shared_site, pids):
    [worker] = [p.pid for p in shared_site.client.processes() if p.parent == pids["in_worker"]]
    os.kill(worker, signal.SIGUSR1)
    os.kill(pids["threads"], signal.SIGUSR1)
    os.kill(pids["batches"], signal.SIGUSR1)
    for name, *words in (
        ("batches", "It ran out of file descriptors", "(ulimit -n)", ".clone()"),
        ("in_worker", f"worker (pid {worker}) ran out of file descriptors", "shortages.py. Close"),
        ("threads", "It ran out of threads", "(ulimit -v"),
    ):
        [found] = eventually(lambda pid=pids[name]: shared_site.client.postmortems(pid))
        finding = diagnose_death(found).finding
        assert all(each in finding for each in (*words, "had grown")), finding
        assert "of 4,000" not in finding


@pytest.mark.long
def test_the_others(site):
    check(site, start(site, ("sockets", "commands", "pools", "mappings", "tidy"), steps=600))


@pytest.mark.long
@needs_root
def test_a_dev_shm_that_fills(site):
    check(site, pids := start(site, ["shared"], steps=400))
    os.kill(pids["shared"], signal.SIGUSR1)
    [found] = eventually(lambda: site.client.postmortems(pids["shared"]))
    finding = diagnose_death(found).finding
    assert "ran out of shared memory" in finding and "256 MB (the size of /dev/shm)" in finding


@pytest.mark.long
@needs_root
def test_zombies_that_use_up_a_users_processes(site):
    [pid] = start(site, ["as_a_user"], steps=5).values()
    os.kill(pid, signal.SIGUSR1)
    eventually(lambda: site.client.processes(pid)[0].step >= 250)
    [found] = site.client.memory(pid, duration_s=0.5)
    assert found.first_limit == "children" and "(ulimit -u)" in found.finding, found
    [found] = eventually(lambda: site.client.postmortems(pid))
    finding = diagnose_death(found).finding
    assert "ran out of child processes" in finding and "zombies of `true`" in finding
