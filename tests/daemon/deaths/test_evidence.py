"""How a process ended, from a kernel that tells much or little."""

import asyncio
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from profd import host
from profd.daemon._agents import exits
from profd.daemon._deaths.evidence import Observed, examine
from profd.daemon._deaths.vitals import Monitor
from profd.daemon._resources.following import Resources
from profd.model import Process
from tests.support.kernel import mountinfo

PID = 42


class Kernel:
    """The files of a process in a cgroup of 1 GB, of either version."""

    def __init__(self, root, version):
        self.root, self.version = root, version
        self.cgroup = root / ("cgroup/job" if version == 2 else "cgroup/memory/job")
        self.cgroup.mkdir(parents=True)
        (root / f"proc/{PID}").mkdir(parents=True)
        (root / f"proc/{PID}/cgroup").write_text("0::/job\n" if version == 2 else "4:memory:/job\n")
        (self.cgroup / ("memory.max" if version == 2 else "memory.limit_in_bytes")).write_text(
            "1073741824\n"
        )
        (root / "proc/self").mkdir()
        (root / "proc/self/mountinfo").write_text(mountinfo(root / "cgroup"))
        self.monitor = Monitor(f"{root}/proc")
        self.count_kills(3, 7)

    def count_kills(self, own, on_host):
        name = "memory.events" if self.version == 2 else "memory.oom_control"
        (self.cgroup / name).write_text(f"oom_kill_disable 0\noom_kill {own}\n")
        (self.root / "proc/vmstat").write_text(f"pgfault 5\noom_kill {on_host}\n")

    def observe(self, status, pages=(100,), note=None):
        agent = SimpleNamespace(with_health=tuple, pid=PID, ancestors=[], process=Process(pid=PID))
        agent.resources = Resources(PID)
        observed = Observed(agent, None)
        observed.status = status
        for count in pages:
            (self.root / f"proc/{PID}/statm").write_text(f"9 {count} 0")
            self.monitor.read([observed.vitals])
        if note is not None:
            observed.keep_note_file(os.memfd_create("note"))
            os.write(observed.note_file, note)
        return observed

    def examine(self, observed):
        try:
            return examine(observed, 4e9, self.monitor)
        finally:
            observed.keep_note_file(None)


@pytest.fixture(params=[1, 2])
def kernel(request, tmp_path):
    return Kernel(tmp_path, request.param)


def test_one_oom_kill_explains_one_sigkill(kernel):
    victim, other = kernel.observe(9, range(1, 1000)), kernel.observe(9)
    kernel.count_kills(4, 8)
    kernel.monitor.read([])  # the count goes up well before a large process has exited
    death = kernel.examine(victim)
    assert (death.cause, death.signal, death.memory_limit_bytes) == ("out_of_memory", 9, 1 << 30)
    pages = [reading.bytes // os.sysconf("SC_PAGE_SIZE") for reading in death.memory]
    assert pages[0] == 1 and pages[-50:] == list(range(950, 1000)) and len(pages) <= 120
    assert kernel.examine(other).cause == "signal"


def test_a_kill_in_another_cgroup_counts_only_once_the_own_is_gone(kernel):
    first, second = kernel.observe(9), kernel.observe(9)
    kernel.count_kills(3, 8)
    assert kernel.examine(first).cause == "signal"
    for file in kernel.cgroup.iterdir():
        file.unlink()
    assert kernel.examine(second).cause == "out_of_memory"


@pytest.mark.parametrize(
    ("status", "note", "cause"),
    [
        (None, b"", "unknown"),
        (None, b'{"status": 0}\n', "unknown"),  # it may have raised a SystemExit
        (None, b'{"status": 1, "exception": "KeyError"}\n', "exception"),
        (None, None, "unknown"),  # the agent had not handed its note's file over
        (0, b'{"status": 2, "exception": "KeyError"}\n', "clean"),
        (3 << 8, b'{"status": 2, "exception": "KeyError"}\n', "status"),
        (11, b'{"status": [\n', "signal"),
    ],
)
def test_the_kernel_has_the_last_word_and_what_it_forgets_is_unknown(tmp_path, status, note, cause):
    kernel = Kernel(tmp_path, 2)
    death = kernel.examine(kernel.observe(status, note=note))
    assert death.cause == cause
    assert any("status is unknown" in text for text in death.notes) == (
        status is None and cause != "clean"
    )


@pytest.mark.parametrize(
    ("path", "own_root", "host_root"),
    [
        ("/../../pods/job", "/", "/../../.."),
        ("/../../../node/pods/job", "/", "/../../.."),
        ("/node/pods/job", "/node/system/profd", "/"),
    ],
    ids=["a cgroup namespace", "one that shares only the root", "a mount of its own cgroup"],
)
@pytest.mark.parametrize("mounts_the_hosts", [True, False])
def test_a_daemon_in_a_pod_never_takes_its_own_cgroup_for_the_jobs(
    kernel, path, own_root, host_root, mounts_the_hosts
):
    proc, own, tree = kernel.root / "proc", kernel.cgroup.parent, kernel.root / "host cgroups"
    for file in kernel.cgroup.iterdir():
        shutil.copy(file, own)  # a limit of 1 GB
    limit = "memory.max" if kernel.version == 2 else "memory.limit_in_bytes"
    for top, pid, size in (("another", 7, 3 << 30), ("node", PID, 2 << 30)):
        kernel.cgroup = tree / ("" if kernel.version == 2 else "memory") / top / "pods/job"
        kernel.cgroup.mkdir(parents=True)
        (kernel.cgroup / "cgroup.procs").write_text(f"{pid}\n")
        (kernel.cgroup.parent / limit).write_text(f"{size}\n")
    (proc / f"{PID}/cgroup").write_text(f"{'0:' if kernel.version == 2 else '4:memory'}:{path}\n")
    mounts = mountinfo(kernel.root / "cgroup", own_root)
    (proc / "self/mountinfo").write_text(mounts + mountinfo(tree, host_root) * mounts_the_hosts)
    kernel.count_kills(0, 7)
    observed = kernel.observe(9)
    kernel.count_kills(1, 7 if mounts_the_hosts else 8)
    death = kernel.examine(observed)
    assert death.cause == "out_of_memory"
    assert death.memory_limit_bytes == (2 << 30 if mounts_the_hosts else None)
    assert any("the whole host's" in note for note in death.notes) != mounts_the_hosts


@pytest.mark.parametrize("has_pidfd", [True, False])
@pytest.mark.parametrize(
    ("code", "status"), [("exit(0)", 0), ("exit(3)", 3 << 8), ("os.kill(os.getpid(), 9)", 9)]
)
def test_the_status_is_read_before_the_parent_reaps(monkeypatch, has_pidfd, code, status):
    if not has_pidfd:
        monkeypatch.delattr(os, "pidfd_open")
        monkeypatch.setattr(exits, "_POLL_S", 0.01)

    async def watch(child):
        result = asyncio.Future()
        exits.on_exit_status(child.pid, host.start_time(child.pid), result.set_result)
        child.stdin.close()
        return await result

    command = [sys.executable, "-c", f"import os, sys; sys.stdin.read(); {code}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as child:
        assert asyncio.run(watch(child)) == status
