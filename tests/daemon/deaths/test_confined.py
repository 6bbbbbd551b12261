"""Deaths under a daemon that is short of rights, of a recent kernel, of sight or of disk."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest

from profd.client import Rule, diagnose_death
from profd.config import daemon_is_up
from tests.daemon.captures.test_recovery import fill, small_disk  # noqa: F401
from tests.support.cluster import PROFD, needs_root
from tests.support.kernel import needs_status
from tests.support.site import eventually

NO_CAPABILITIES = ["setpriv", "--bounding-set=-all", "--nnp"]
# As before Linux 6.15, when the parent is the first to read the status.
FORGETFUL = """
import os
from profd.daemon._agents import exits
from profd.daemon.main import main
exits.status_in_proc = lambda *_: None
exits._status_of = lambda _: os.close(-1)
main()
"""
CHILD = """
import multiprocessing
def run():
    agent.step(), print("ready", os.getpid(), flush=True)
    while not os.path.exists("end"): time.sleep(0.01)
    raise SystemExit({})
child = multiprocessing.get_context("fork").Process(target=run)
child.start(), child.join(), os.remove("end")
"""


def start_daemon(site, *command):
    site.start([*command], agent=False)
    eventually(lambda: daemon_is_up(site.settings))


def wait_for_agent(site, pid):
    # The agent answers in order, so it has handed over its note's file by then.
    eventually(lambda: any(p.pid == pid and not p.stale for p in site.client.processes()))


def end(site, code, prefix=()):
    """Run a job to its end, and leave it unreaped."""
    start = "import os, sys, time; from profd import agent; agent.step(); input()\n"
    job = site.start([*prefix, sys.executable, "-c", start + code], cwd=site.root)
    wait_for_agent(site, job.pid)
    job.tell("go")
    if "multiprocessing" in code:
        wait_for_agent(site, child := job.expect("ready"))
        job.child = child
        (site.root / "end").touch()
    os.waitid(os.P_PID, job.pid, os.WEXITED | os.WNOWAIT)
    return job


def ends(site, pid):
    found = site.client.postmortems(pid)
    return [(d.cause, d.exit_status, d.signal) for each in found for d in each.processes]


@needs_root
@needs_status
def test_a_daemon_with_no_capabilities_waits_for_the_parent_to_reap(site):
    start_daemon(site, *NO_CAPABILITIES, *PROFD)
    for code, expected in (
        ("os._exit(3)", [("status", 3, None)]),
        ("os.kill(os.getpid(), 15)", [("signal", None, signal.SIGTERM)]),
        ("os._exit(0)", []),
    ):
        job = end(site, code)
        time.sleep(0.2)  # a parent that polls, as torchrun does
        job.process.wait()
        assert ends(site, job.pid) == expected


@pytest.mark.long
@needs_root
def test_a_process_that_is_never_reaped_still_has_its_post_mortem(site):
    start_daemon(site, *NO_CAPABILITIES, *PROFD)
    assert ends(site, end(site, "os._exit(3)").pid) == [("unknown", None, None)]


@pytest.fixture(scope="module")
def forgetful(shared_site):
    start_daemon(shared_site, sys.executable, "-c", FORGETFUL)
    return shared_site


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("raise SystemExit(3)", [("status", 3, None)]),
        ("raise SystemExit(-1)", [("status", 255, None)]),
        ("pass", []),
        ("try:\n sys.exit(2)\nexcept SystemExit:\n pass", []),
        (CHILD.format(0), []),
        (
            "import ctypes; c = ctypes.CDLL(None); c.on_exit(c.abort, None)",
            [("unknown", None, None)],
        ),
        (
            "from profd.agent import _runtime as r\n"
            "from profd.agent._process.pytorch import destructors as d\n"
            "r.agent.on_exit = d.suspend_for_good; raise SystemExit(4)",
            [("status", 4, None)],
        ),
    ],
    ids=["raised", "negative", "clean", "caught", "child", "crash in exit", "no destructors"],
)
def test_the_agent_knows_the_status_that_the_kernel_forgets(forgetful, code, expected):
    job = end(forgetful, code)
    job.process.wait()
    assert ends(forgetful, job.pid) == expected and job.stderr == ""


def test_it_knows_that_of_a_multiprocessing_child(forgetful):
    job = end(
        forgetful, CHILD.format(5).replace("agent.step(),", "agent.start(rank=1), agent.step(),")
    )
    assert ends(forgetful, job.child) == [("status", 5, None)]


def test_an_end_that_nothing_tells_of_is_not_called_clean(forgetful):
    job = end(forgetful, "sys.modules['ctypes'] = None; raise SystemExit(3)")
    job.process.wait()
    [postmortem] = forgetful.client.postmortems(job.pid)
    assert re.search("unknown.*may have exited cleanly", diagnose_death(postmortem).finding)


@pytest.mark.parametrize("is_killed", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_death_on_a_full_disk_is_held_until_there_is_room(site, small_disk, is_killed):  # noqa: F811
    site.env["PROFD_STORE"] = str(store := small_disk / "store")
    incidents = site.client.follow_rule(Rule(hang_s=600))
    fill(small_disk, leaving=0)
    job = end(site, "1 / 0")
    next(incidents)
    if is_killed:
        site.kill_daemon()
    screen = " ".join(site.profctl("postmortem", "--pid", job.pid).stdout.split())
    assert "ZeroDivisionError" in screen and "holds this until it can" in screen
    (small_disk / "ballast").unlink()
    if is_killed:
        site.stop_daemon()  # as a user may, at once
    eventually(lambda: len(list(store.glob("*/*.json"))) == 2)
    [postmortem], [incident] = site.client.postmortems(), site.client.incidents()
    assert incident.postmortem_id == postmortem.id
    eventually(lambda: not any((site.settings.control_dir / "unstored").iterdir()))


@pytest.fixture
def pods():
    """Memory cgroups of version 1, inside this process's own, for a daemon and for a job."""
    own = re.search(r":memory:(.*)", Path("/proc/self/cgroup").read_text())
    if not own or not os.access(folder := f"/sys/fs/cgroup/memory{own[1]}", os.W_OK):
        pytest.skip("needs a memory cgroup of version 1 that it may write to")
    top = Path(folder, f"profd-test-{os.getpid()}")
    for name, limit in (("daemon", 900 << 20), ("job", 100 << 20)):
        (top / name / "container").mkdir(parents=True)
        (top / name / "container/memory.limit_in_bytes").write_text(str(limit))
        (top / name / "container/memory.swappiness").write_text("0")
    yield top
    for procs in top.glob("*/container/cgroup.procs"):
        eventually(lambda: not procs.read_text())  # noqa: B023
    for folder, _, _ in os.walk(top, topdown=False):
        os.rmdir(folder)


@pytest.mark.long
@needs_root
@pytest.mark.parametrize("has_namespace", [True, False])
def test_a_daemon_in_a_pod_has_the_jobs_limit_and_oom_kills(pods, site, has_namespace):
    def enter(name):
        return ["sh", "-c", f'echo $$ >{pods}/{name}/container/cgroup.procs && exec "$@"', "sh"]

    (host := site.root / "host").mkdir()
    mounts = (
        f"mount --rbind -o ro /sys/fs/cgroup {host} && "
        f'mount --bind {pods}/daemon/container /sys/fs/cgroup/memory && exec "$@"'
    )
    namespaces = ["unshare", "--mount", *["--cgroup"] * has_namespace, "sh", "-c", mounts, "sh"]
    start_daemon(site, *enter("daemon"), *namespaces, *NO_CAPABILITIES, *PROFD)
    job = end(site, "kept = b'x' * (400 << 20)", prefix=enter("job"))
    job.process.wait()
    [[death]] = (each.processes for each in site.client.postmortems(job.pid))
    assert (death.cause, death.memory_limit_bytes) == ("out_of_memory", 100 << 20)
    assert not any("whole host" in note for note in death.notes)
