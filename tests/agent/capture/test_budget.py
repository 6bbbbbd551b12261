import subprocess
import sys

import pytest

from profd.agent._process.limits import free_bytes, ranks_on_host
from tests.support.kernel import mountinfo

GB = 1 << 30


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/", {}, 64 * GB),
        (
            "0::/job/task",
            {
                "job/memory.max": 8 * GB,
                "job/memory.current": 7 * GB,
                "job/memory.stat": f"anon 5\ninactive_file {GB}\nactive_file {GB}",
                "job/task/memory.max": "max",
                "job/task/memory.current": GB,
            },
            3 * GB,
        ),
        ("0::/../outside", {"memory.max": 2 * GB, "memory.current": GB}, GB),
        (
            "5:cpu:/a\n4:memory:/a",
            {"memory/a/memory.limit_in_bytes": 4 * GB, "memory/a/memory.usage_in_bytes": 5 * GB},
            0,
        ),
    ],
    ids=["no limit", "a parent's limit", "a container's root", "version 1, overdrawn"],
)
def test_free_memory_is_that_of_the_tightest_cgroup(tmp_path, membership, files, free):
    tree = {f"cgroups/{name}": content for name, content in files.items()}
    tree |= {"proc/meminfo": f"MemAvailable: {64 << 20} kB", "proc/self/cgroup": membership}
    tree["proc/self/mountinfo"] = mountinfo(tmp_path / "cgroups")
    for name, content in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert free_bytes(f"{tmp_path}/proc") == free


@pytest.mark.parametrize(
    ("env", "ranks"),
    [
        ({}, 1),
        ({"LOCAL_WORLD_SIZE": "8", "SLURM_STEP_TASKS_PER_NODE": "1(x16)"}, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x30),4"}, 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 4),
        ({"LOCAL_WORLD_SIZE": "many", "MPI_LOCALNRANKS": "0"}, 1),
    ],
)
def test_the_ranks_that_share_a_host_are_counted_under_any_launcher(env, ranks):
    assert ranks_on_host(env) == ranks


def test_the_peak_of_a_jobs_launcher_is_not_the_jobs():
    job = "from profd.agent._process import limits; print(limits.peak_resident_bytes())"
    launcher = "import os, sys; big = b'x' * (200 << 20); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", launcher, sys.executable, "-c", job]
    assert 1 << 20 < int(subprocess.check_output(command)) < 100 << 20
