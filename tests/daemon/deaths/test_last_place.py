"""A death has its true line after a signal too, and ranks that fall out of step are told apart."""

import os
import signal
import sys

import pytest
import torch

from profd.agent._shared.exit_file import CALL, IN_CALL, SLOT_BYTES
from profd.client import diagnose_death, diagnose_hang
from profd.daemon._deaths import last_place
from profd.model import Death, Frame, Role, Selector
from tests.daemon.deaths.test_deaths import Trainers
from tests.support.kernel import needs_status
from tests.support.site import JOBS, eventually

pytestmark = needs_status
needs_recorder = pytest.mark.skipif(torch.__version__ < "2.9", reason="gloo has no recorder")


def line_of(comment):
    lines = (JOBS / "deaths.py").read_text().splitlines()
    [number] = [at for at, line in enumerate(lines, 1) if line.endswith(f"# {comment}")]
    return f"({JOBS / 'deaths.py'}:{number})"


@pytest.fixture(scope="module")
def site(shared_site):
    shared_site.client.info()
    return shared_site


@pytest.fixture(scope="module")
def trainers(site):
    return Trainers(site)


@pytest.mark.parametrize("ending", ["worker_crash", "early_worker_crash", "layered_worker_crash"])
def test_a_loader_worker_that_crashes_has_its_line(site, trainers, ending):
    pid = trainers.start(ending)
    (site.root / f"end-{pid}").touch()
    if ending == "worker_crash":
        [worker] = eventually(
            lambda: [p for p in site.client.processes() if p.role is Role.WORKER and not p.stale]
        )
        (site.root / f"seen-{worker.pid}").touch()
    assert trainers.server.expect("ended") == 1
    found = diagnose_death(*site.client.postmortems(pid))
    worker, trainer = found.processes
    assert (worker.role, worker.signal, trainer.pid) == ("worker", signal.SIGSEGV, pid)
    assert f"That was in unpack {line_of('the fatal line')}." in found.finding
    assert "PYTHONFAULTHANDLER" not in found.finding
    stderr = (site.root / f"stderr-{pid}").read_text()
    assert stderr == "ERROR: Unexpected segmentation fault encountered in worker.\n\0"


CRASHING = """
import ctypes, faulthandler, os, re, resource, signal, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
def défaut():
    {}
sys.stdin.read()
caught = int(re.search(r"SigCgt:\\s*(\\w+)", open("/proc/self/status").read())[1], 16)
print("caught", caught & 0x7FFFFFFF, flush=True)
print("handlers", [int(signal.getsignal(n) is None) for n in range(1, 32)], flush=True)
défaut()
"""
ON = {"PYTHONFAULTHANDLER": "1"}
SEGFAULT = "ctypes.string_at(0)"
REUSE = "os.closerange(3, 99); [os.open(sys.argv[1], os.O_RDWR) for _ in range(20)]"
NATIVE = (
    "libc = ctypes.CDLL(None); libc.pthread_create(ctypes.byref(ctypes.c_long()), 0, libc.abort, 0)"
)
CRASHES = {
    "the advice": (ON, SEGFAULT, "That was in défaut ({}:5)."),
    "enabled by the job": ({}, "faulthandler.enable(); os.abort()", "That was in défaut ({}:5)."),
    "a full stack": (ON, "faulthandler._stack_overflow()", "That was in défaut ({}:5)."),
    "reused descriptors": (ON, f"{REUSE}; {SEGFAULT}", "That was in défaut ({}:5)."),
    "a native thread": (ON, f"{NATIVE}; signal.pause()", "a thread that was running no Python"),
    "disabled": (ON, f"faulthandler.disable(); {SEGFAULT}", "With PYTHONFAULTHANDLER=1"),
    "never enabled": ({}, SEGFAULT, "With PYTHONFAULTHANDLER=1"),
}


def without_threads(stderr):
    """faulthandler lists the agent's thread too, and each thread's address."""
    parts = [part for part in stderr.split("\n\n") if "/profd/agent/" not in part]
    return [line for part in parts for line in part.splitlines() if "hread 0x" not in line]


@pytest.mark.parametrize("name", CRASHES)
def test_a_crash_has_its_line_where_faulthandler_is_on_and_is_unchanged(site, tmp_path, name):
    env, code, words = CRASHES[name]
    script, bystander = tmp_path / "job.py", tmp_path / "empty"
    script.write_text(CRASHING.format(code))
    bystander.touch()
    command = [sys.executable, script, bystander]
    ours, plain = (site.start(command, agent=agent, env=env) for agent in (True, False))
    eventually(lambda: any(p.pid == ours.pid and not p.stale for p in site.client.processes()))
    ends = []
    for job in (ours, plain):
        job.process.stdin.close()
        ends.append((job.remaining_lines(), job.process.wait(), without_threads(job.stderr)))
    assert ends[0] == ends[1] and ends[0][1] < 0 and bystander.read_bytes() == b""
    finding = diagnose_death(*site.client.postmortems(ours.pid)).finding
    assert words.format(script) in finding
    assert ("PYTHONFAULTHANDLER" in finding) == ("PYTHONFAULTHANDLER" in words)


def start_ranks(site, name):
    env = {"PROFD_JOB": name, "TORCH_FR_BUFFER_SIZE": "2000"}
    jobs, who = site.ranks(f"deaths.{name}", count=3, env=env), Selector(jobs=(name,))
    eventually(lambda: sum(bool(p.recorder) for p in site.client.processes(who)) == 3)
    for job in jobs:
        job.tell("go")
    return jobs, who


def explained(site, jobs):
    for job in jobs:
        job.process.wait()
    [found] = eventually(
        lambda: [p for p in site.client.postmortems(jobs[0].pid) if len(p.processes) == 3]
    )
    return diagnose_death(found)


@needs_recorder
def test_a_rank_that_leaves_the_loop_early_dies_in_its_next_collective(site):
    jobs, _ = start_ranks(site, "short_shard")
    found = explained(site, jobs)
    place = f"short_shard {line_of('the loss of the epoch')}"
    death = found.processes[0]
    assert (death.rank, death.signal, death.where_age_s) == (1, signal.SIGABRT, None)
    assert found.culprits == (1,) and death.where == place
    words = f"Rank 1 left the loop early: after 5 steps it went on to all_reduce, in {place}"
    assert words in found.finding


@needs_recorder
def test_a_barrier_that_one_rank_alone_calls_is_named_alive_and_dead(site):
    jobs, who = start_ranks(site, "lone_barrier")
    hang = eventually(lambda: (each := diagnose_hang(site.client, who)).waits and each)
    for job in jobs[1:]:
        job.process.stdin.close()
    for found in (hang, explained(site, jobs)):
        assert found.culprits == (0,), found.finding
        assert (
            f"0 called barrier, at checkpoint {line_of('only the writer comes here')}"
            in found.finding
        )


SAVING = (Frame(function="save", file="train.py", line=9),)
IN_BARRIER = (
    b'{"call": {"name": "barrier", "where": "", "callers": [], "site": 1}, '
    b'"frames": [{"function": "meet", "file": "train.py", "line": 3}]}\n'
)


@pytest.mark.parametrize(
    ("text", "fields", "function"),
    [
        (IN_BARRIER, {"where_age_s": 6}, "meet"),
        (IN_BARRIER, {"where_age_s": 1}, "save"),
        (IN_BARRIER, {"where_age_s": 6, "since_step_s": 1}, "save"),
        (IN_BARRIER[:-9], {"where_age_s": 6}, "save"),
    ],
    ids=["in it", "sampled since", "a step since", "damaged"],
)
def test_an_open_call_is_the_place_of_death_unless_the_process_went_on(text, fields, function):
    slot = (CALL.pack(IN_CALL, False, 5) + text).ljust(SLOT_BYTES, b"\0")
    death = last_place.with_last_call(Death(time=10, frames=SAVING, **fields), slot)
    assert (death.frames[-1].function, death.where_age_s is None) == (function, function == "meet")


@pytest.mark.parametrize("end", [{"signal": 9}, {"exit_status": 1}, {"signal": 11, "ended": 99}])
def test_a_signal_that_a_process_survived_is_not_its_death(end):
    crash = last_place.Crash(signal.SIGSEGV, 1, False, 5, SAVING)
    assert last_place.with_crash(Death(signal=11, ended=6), crash).frames == SAVING
    assert last_place.with_crash(Death(**{"ended": 6, **end}), crash).frames == ()


def test_a_worker_is_first_although_the_daemon_notices_its_end_late(site, trainers):
    pid, daemon = trainers.start("worker_crash"), site.client.info().pid
    (site.root / f"end-{pid}").touch()
    [worker] = eventually(
        lambda: [p for p in site.client.processes() if p.role is Role.WORKER and not p.stale]
    )
    os.kill(daemon, signal.SIGSTOP)
    try:
        (site.root / f"seen-{worker.pid}").touch()
        assert trainers.server.expect("ended") == 1
    finally:
        os.kill(daemon, signal.SIGCONT)
    first, _ = diagnose_death(*site.client.postmortems(pid)).processes
    assert (first.pid, first.role) == (worker.pid, "worker")
