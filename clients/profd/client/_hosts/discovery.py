"""Finds a job's hosts: from a list, or by running the scheduler's own commands."""

from __future__ import annotations

import re
import subprocess
from typing import NamedTuple

import msgspec

from profd.client._hosts.hostlist import parse_hosts
from profd.config import Address, parse_address
from profd.model import Invalid, NotFound, ProfdError, Unreachable
from profd.model._checks import check_arguments

_TIMEOUT_S = 30.0
_SLURM_JOB = re.compile(r"[0-9]{1,10}([_+][0-9]{1,10})?")
_JOB_DIRECTORY = re.compile(r"/profd-[0-9]+-job([0-9]+)$")


class Host(NamedTuple):
    name: str
    addresses: tuple[Address, ...]
    """The addresses where the host's daemon may listen. The first that answers is used."""
    slurm_jobs: tuple[str, ...] = ()
    """Their ids, if it is a node of a Slurm job."""

    def accepts(self, directory: str) -> bool:
        """Jobs share ports, so the daemon with this directory may be that of another job."""
        job = _JOB_DIRECTORY.search(directory)
        return not (job and self.slurm_jobs) or job[1] in self.slurm_jobs


class Placement(NamedTuple):
    """Where a job runs."""

    hosts: tuple[Host, ...]
    jobs: tuple[str, ...] = ()
    """The job names that distinguish the job's processes from others on those hosts."""


@check_arguments
def on_hosts(text: str, port: int | str) -> Placement:
    """The hosts in a list like `node[01-04],login:7000`, or in `@FILE`."""
    port = _port_number(port)
    return Placement(tuple(Host(name, (parse_address(name, port),)) for name in parse_hosts(text)))


class _SlurmRecord(NamedTuple):
    """A line of squeue: a job, a task of an array, or a component of a heterogeneous job."""

    number: str
    """Its own job id."""
    state: str
    nodes: str
    name: str
    """Like 1234, 1234_7 in an array, or 1234+1 in a heterogeneous job."""

    @property
    def job_ids(self) -> tuple[str, ...]:
        """The ids that its tasks may have. A step over several components has the first one's."""
        leader, plus, _ = self.name.partition("+")
        return tuple(dict.fromkeys((leader, self.number))) if plus else (self.number,)


@check_arguments
def in_slurm(job: str, port: int | str) -> Placement:
    """The nodes of a Slurm job, of one task of an array, or of one component, given by its id.

    The id of a heterogeneous job stands for all of its components.
    """
    port = _port_number(port)
    running = _running_records(job)
    nodes = ",".join(record.nodes for record in running)
    # A node's name need not be its address.
    output = _run("sinfo", "--noheader", "--Node", "--all", f"--nodes={nodes}", "--format=%N|%o")
    node_addresses = dict(
        line.strip().split("|") for line in output.splitlines() if line.count("|") == 1
    )
    job_ids: dict[str, list[str]] = {}
    for record in running:
        for name in parse_hosts(record.nodes):
            job_ids.setdefault(name, []).extend(record.job_ids)
    hosts = []
    for name, ids in job_ids.items():
        ports = dict.fromkeys((*(each for job_id in ids for each in _job_ports(int(job_id))), port))
        addresses = (Address(node_addresses.get(name) or name, each) for each in ports)
        hosts.append(Host(name, tuple(addresses), tuple(ids)))
    jobs = dict.fromkeys(f"slurm-{number}" for record in running for number in record.job_ids)
    return Placement(tuple(hosts), tuple(jobs))


def _running_records(job: str) -> list[_SlurmRecord]:
    if not _SLURM_JOB.fullmatch(job):
        raise Invalid(f"{job[:100]!r} is not a Slurm job's id. `squeue --me` shows them.")
    output = _run("squeue", "--noheader", f"--jobs={job}", "--format=%A|%T|%N|%i")
    rows = (line.strip().split("|") for line in output.splitlines() if line.count("|") == 3)
    records = [_SlurmRecord(*row) for row in rows]
    if "+" in job:
        records = [record for record in records if record.name == job]
    running = [record for record in records if record.state == "RUNNING"]
    if not running:
        state = records[0].state.lower() if records else "not in the queue"
        raise NotFound(f"Slurm job {job} is {state}. `squeue --me` shows what is running.")
    if len(running) > 1 and "+" not in running[0].name:
        raise Invalid(
            f"Slurm job {job} is an array with {len(running)} running tasks. "
            f"Choose one, like {running[0].name}."
        )
    return running


def _job_ports(job: int) -> range:
    """Those that deploy/slurm/profd-wrap chooses from. That script has this formula."""
    first = 7500 + job % 64 * 4
    return range(first, first + 4)


class _Metadata(msgspec.Struct):
    uid: str


class _Spec(msgspec.Struct, rename="camel"):
    node_name: str = ""


class _Status(msgspec.Struct):
    phase: str = ""
    host_ip: str = msgspec.field(default="", name="hostIP")


class _Pod(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec
    status: _Status


class _Pods(msgspec.Struct):
    items: list[_Pod]


@check_arguments
def in_kubernetes(selector: str, port: int | str, namespace: str | None = None) -> Placement:
    """The nodes of the pods that match a label selector. The daemons run on those nodes."""
    port = _port_number(port)
    if not selector.strip():
        raise Invalid("--k8s-selector is empty. Write it like job-name=bert.")
    scope = [] if namespace is None else [f"--namespace={namespace}"]
    output = _run("kubectl", "get", "pods", f"--selector={selector}", "--output=json", *scope)
    try:
        pods = msgspec.json.decode(output, type=_Pods).items
    except msgspec.DecodeError as error:
        raise ProfdError(f"kubectl gave no list of pods: {error}.") from None
    running = [pod for pod in pods if pod.status.phase == "Running" and pod.status.host_ip]
    if not running:
        found = f"None of the {len(pods)} pods that match {selector!r} is running"
        raise NotFound(
            f"{found if pods else f'No pod matches {selector!r}'}. Check --k8s-namespace, and "
            "`kubectl get pods --show-labels`."
        )
    nodes = {pod.spec.node_name: Address(pod.status.host_ip, port) for pod in running}
    hosts = tuple(Host(name, (address,)) for name, address in sorted(nodes.items()))
    return Placement(hosts, tuple(f"pod-{pod.metadata.uid}" for pod in running))


def _port_number(port: int | str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", str(port)) or int(port) > 65535:
        raise Invalid(f"port must be a number up to 65535, such as 7461, not {str(port)[:100]!r}.")
    return int(port)


def _run(*command: str) -> str:
    program = command[0]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S, check=False
        )
    except FileNotFoundError:
        raise NotFound(
            f"There is no {program} on PATH. Run profctl where it works, or use --hosts."
        ) from None
    except subprocess.TimeoutExpired:
        raise Unreachable(
            f"{program} gave no answer in {_TIMEOUT_S:.0f} s. Try again, or use --hosts."
        ) from None
    if done.returncode:
        message = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:500].rstrip(".")
        raise ProfdError(f"{program} failed: {message}. Check the job with it, or use --hosts.")
    return done.stdout.decode(errors="replace")
