"""Tests against a real Slurm cluster on loopback, which has its own ports, key and state."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest

from profd.client._hosts.hostlist import parse_hosts
from profd.client.fleet import in_slurm
from tests.support.cluster import free_port, needs_root, program, simulate, steps_by_rank
from tests.support.site import JOBS, ROOT, eventually

pytestmark = [pytest.mark.long, needs_root, pytest.mark.timeout(400)]

CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller}
SlurmUser=root
AuthInfo=socket={root}/munge.sock
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName=gpu07 NodeHostname={host} NodeAddr=127.0.0.1 Port={node} CPUs=8
NodeName=gpu08 NodeHostname=other NodeAddr=127.0.0.1 Port={other} CPUs=8
SchedulerParameters=bf_interval=1
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def output_of(site, *command):
    return subprocess.run(command, env=site.env, capture_output=True, text=True).stdout.strip()


@pytest.fixture(scope="module")
def home(shared_cluster):
    site = shared_cluster.home
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="profd-slurm-")))
        root.chmod(0o755)
        (key := root / "munge.key").write_bytes(os.urandom(128))
        key.chmod(0o600)
        names = {"host": socket.gethostname().partition(".")[0], "root": root}
        ports = {name: free_port() for name in ("controller", "node", "other")}
        text = CONFIGURATION.format(**ports, **names)
        (root / "slurm.conf").write_text(text)
        site.env["SLURM_CONF"] = str(root / "slurm.conf")
        site.env["PATH"] = f"{Path(sys.executable).parent}:{site.env['PATH']}"
        files = [f"--{kind}-file={root}/munge.{kind}" for kind in ("key", "pid", "seed")]
        munge = [program("munged"), "--foreground", f"--socket={root}/munge.sock", *files]
        stack.callback(site.start(munge, agent=False).kill)
        eventually((root / "munge.sock").exists)
        nodes = ([program("slurmd"), "-D", "-N", name] for name in ("gpu07", "gpu08"))
        for command in ([program("slurmctld"), "-D"], *nodes):
            stack.callback(site.start(command, agent=False).kill)
        eventually(lambda: output_of(site, "sinfo", "--noheader", "--format=%T") == "idle")
        yield site


def srun(home, name, *command, **env):
    options = [
        f"--job-name={name}",
        "--ntasks=2",
        "--nodelist=gpu07",
        "--input=all",
        "--unbuffered",
    ]
    job = home.start(["srun", *options, *command], agent=False, env=env)
    job.expect("ready")
    job.id = output_of(home, "squeue", "--noheader", f"--name={name}", "--format=%A")
    return job


def test_a_wrapped_job_is_captured_by_its_id_and_leaves_no_daemon(home):
    command = (ROOT / "deploy/slurm/profd-wrap", sys.executable, JOBS / "ranks.py", "ddp")
    env = {"SLURM_TMPDIR": str(home.root), "MEETING": str(home.root / "meeting")}
    job = srun(home, "wrapped", *command, GLOO_SOCKET_IFNAME="lo", PROFD_JOB="renamed", **env)
    try:
        result = home.json("trigger", "--slurm-job", job.id, "--pa", 3)
    finally:
        job.process.stdin.close()
    assert [(t["rank"], t["host"]) for t in result["targets"]] == [(0, "gpu07"), (1, "gpu07")]
    assert steps_by_rank(result)[0] == steps_by_rank(result)[1]
    assert job.process.wait() == 0, job.stderr
    socket_file = home.root / f"profd-0-job{job.id}/agent.sock"
    assert socket_file.parent.is_dir()
    eventually(lambda: not socket_file.exists())
    home.profctl("trigger", "--slurm-job", job.id, status=1)


def test_a_wrapped_job_can_listen_on_a_port_made_from_its_id(home):
    task = (
        "import os, socket\n"
        "job = int(os.environ['SLURM_JOB_ID'])\n"
        "for base in (10_000, 15_000, 20_000) if os.environ['SLURM_PROCID'] == '0' else ():\n"
        "    socket.create_server(('127.0.0.1', base + job % 10_000))"
    )
    command = ["srun", "-n2", ROOT / "deploy/slurm/profd-wrap", sys.executable, "-c", task]
    home.start(command, agent=False, env={"SLURM_TMPDIR": str(home.root)}).wait()


def test_a_node_wide_daemon_gives_only_that_jobs_processes(home, shared_cluster):
    node = shared_cluster.host()
    simulate(node, "someone else's", count=2)
    task = f'exec "$0" -S {JOBS}/simulated.py mine "$SLURM_PROCID" 1 2'
    job = srun(home, "plain", "sh", "-c", task, sys.executable, PROFD_DIR=node.env["PROFD_DIR"])
    try:
        eventually(lambda: node.client.info().agents == 4)
        port = {"PROFD_PORT": node.address.partition(":")[2]}
        found = home.json("list", "--slurm-job", job.id, env=port)["processes"]
    finally:
        job.process.stdin.close()
    assert [(process["job"], process["rank"]) for process in found] == [("mine", 0), ("mine", 1)]
    assert job.process.wait() == 0


def test_a_heterogeneous_job_is_found_whole_or_by_its_components(home):
    task = f'exec "$0" -S {JOBS}/simulated.py parts "$SLURM_PROCID" 1 2'
    wrapped = (ROOT / "deploy/slurm/profd-wrap", "sh", "-c", task, sys.executable)
    command = ["srun", "--job-name=parts", "--input=all", "--unbuffered", "-n1", ":", "-n1"]
    job = home.start([*command, *wrapped], agent=False, env={"SLURM_TMPDIR": str(home.root)})
    try:
        job.expect("ready"), job.expect("ready")
        names = output_of(home, "squeue", "--noheader", "--name=parts", "--format=%i").split()
        leader = names[0].partition("+")[0]
        hosts = [[host.name for host in found.hosts] for found in places(home, leader, *names)]
        assert hosts == [["gpu07", "gpu08"], ["gpu07"], ["gpu08"]]
        # Both nodes are this machine, so they share the job's daemon.
        eventually(lambda: len(home.json("list", "--slurm-job", leader)["processes"]) == 2)
        assert home.json("list", "--slurm-job", f"{leader}+1")["processes"]
    finally:
        job.process.stdin.close()
    assert job.process.wait() == 0


def places(home, *jobs):
    with patch.dict(os.environ, SLURM_CONF=home.env["SLURM_CONF"]):
        return [in_slurm(job, 1) for job in jobs]


def test_a_job_that_is_waiting_or_unknown_is_explained(home):
    held = output_of(home, "sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap=true")
    assert "is pending" in home.profctl("trigger", "--slurm-job", held, status=1).stderr
    assert "Invalid job id" in home.profctl("trigger", "--slurm-job", 99999, status=1).stderr


@pytest.mark.parametrize("text", ["n[08-11,3],x", "r[1-2]n[001-002]", "a[9-10],b[099-101]"])
def test_ranges_expand_as_scontrol_expands_them(home, text):
    assert parse_hosts(text) == output_of(home, "scontrol", "show", "hostnames", text).split()
