"""Real trainers that wait for their threads and children, followed to the end."""

import os
import re
import signal

import pytest

from profd.client import Rule, diagnose_hang
from profd.client._outside import pyspy
from profd.model import Denied
from tests.support.kernel import needs_status
from tests.support.site import eventually

# By fault: what the finding says, in this order.
FINDINGS = {
    "retrying_worker": ("for a batch from the loader's worker", "is in retry (", "is sleeping"),
    "lock_at_fork": ("look_up (", "lock `index_lock`", "parent's thread indexer", "rebuild ("),
    "silent_worker": ("loader's worker", "in relock (", "in futex", "pthread_mutex_lock (libc"),
    "unpicklable_batch": ("for a batch", "could not pickle", "TypeError"),
    "dead_producer": ("Queue `source.batches`", "prefetch", "died of KeyError", "produce ("),
    "polled_producer": ("in polled_producer (", "thread prefetch died of KeyError"),
    "stuck_producer": ("for thread download", "work (", "to read from a pipe"),
    "failed_task": ("Queue `source.batches`", "task failed with KeyError", "produce ("),
    "thread_at_exit": ("has ended its program", "thread uploader", "upload (", "Queue `todo`"),
    "crossed_locks": ("lock `stats`", "thread averager", "lock `weights`", "in a cycle"),
    "released_lock": ("at evict (", "lock `cache`, which is held by itself", "deadlock"),
    "join_before_get": ("join_before_get (", "write to a full pipe", "in a cycle"),
    "unread_pipe": ("the child `head ", "write to a full pipe", "in a cycle"),
    "killed_in_pool": ("a pool's result", "is dead: it was killed by SIGSEGV"),
    "failed_child": ("multiprocessing.Queue `results`", "is dead: it exited with status 3"),
    "builtin_task": ("a pool's result from the child process", "is sleeping"),
    "openmp_after_fork": ("in evaluate (", "libgomp", "OpenMP's threads do not survive a fork"),
    "nested_future": ("thread io_0", "save (", "queued behind them"),
    "child_without_agent": ("for the child process", "in poll_server (<string>:3)"),
    "locked_file": ("to lock /", "held by the child `flock ", "`sleep 240`"),
}


@pytest.fixture(scope="module")
def site(shared_site):
    shared_site.client.info()
    return shared_site


@pytest.fixture(scope="module")
def server(site):
    server = site.job("waits.serve", cwd=site.root)
    yield server
    server.finish()


@pytest.fixture(scope="module")
def pids(server):
    server.tell(" ".join(FINDINGS))
    return dict(server.expect("stuck") for _ in FINDINGS)


def says(finding, parts):
    return re.search(".*".join(map(re.escape, parts)), finding)


def settled(site, pid, parts):
    """The job has said that it is about to be stuck."""
    for _ in range(60):
        eventually(lambda: site.client.stacks(pid)[0].process.stalled)
        if says((diagnosis := diagnose_hang(site.client, pid)).finding, parts):
            break
    return diagnosis


@pytest.mark.parametrize("fault", FINDINGS)
def test_a_wait_is_followed_to_its_end(site, pids, fault):
    finding = settled(site, pids[fault], FINDINGS[fault]).finding
    assert says(finding, FINDINGS[fault]), finding
    assert "harmless" not in finding and "could also be" not in finding


def test_the_stack_of_the_stuck_child_is_shown_and_not_those_of_idle_ones(site, pids):
    settled(site, pid := pids["retrying_worker"], FINDINGS["retrying_worker"])
    [child] = site.json("stacks", "--pid", pid)["processes"][0]["children"]
    screen = site.profctl("stacks", "--pid", pid).stdout
    assert screen.count("_worker_loop (") == 1 and f"Pid {child['pid']}: MainThread" in screen


def test_without_ptrace_rights_it_says_so_and_gives_the_rest(site, pids, monkeypatch):
    def refuse(pid):
        raise Denied("You lack the ptrace rights.")

    settled(site, pid := pids["silent_worker"], FINDINGS["silent_worker"])
    monkeypatch.setattr(pyspy, "check_rights", refuse)
    finding = diagnose_hang(site.client, pid).finding
    assert says(finding, ("loader's worker", "blocked in futex", "lack the ptrace")), finding


def test_only_a_process_that_is_stuck_in_native_code_is_stopped(site, pids, monkeypatch):
    dump, stopped = pyspy.dump, []

    def noting(pid, native=False):
        stopped.extend([pid] * native)
        return dump(pid, native)

    for fault in ("retrying_worker", "lock_at_fork", "child_without_agent", "silent_worker"):
        settled(site, pids[fault], FINDINGS[fault])
        with monkeypatch.context() as patches:
            patches.setattr(pyspy, "dump", noting)
            [process] = diagnose_hang(site.client, pids[fault]).processes
    assert stopped == [process.children[0].pid]


@needs_status
def test_an_incident_and_a_post_mortem_have_the_same_chain(site, server):
    server.tell("retrying_worker")
    _, pid = server.expect("stuck")
    incidents = site.client.follow_rule(Rule(pids=(pid,), hang_s=1.5))
    chain = FINDINGS["retrying_worker"][:2]  # one look may find the worker awake
    assert says(next(incidents).finding, chain)
    os.killpg(pid, signal.SIGKILL)
    assert next(each for each in incidents if each.kind == "death")
    finding = site.json("postmortem", "--pid", pid)["finding"]
    assert says(finding, ("had been hung", *chain)), finding
