"""Finds this process's rank, job name and command line."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

_RANKS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)
_RAY_NIL_JOB_ID = "ffffffff"
_SPAWN_COMMANDS = ("from multiprocessing.", "import sys; from multiprocessing.")

attached = False
"""The agent was injected into a running job, so its step numbers start from that moment."""


def disabled(env: Mapping[str, str]) -> bool:
    """Whether a process with this environment must not start an agent."""
    return env.get("PROFD_DISABLE", "") not in ("", "0")


def rank_and_world() -> tuple[int | None, int | None]:
    """The rank and world size: from the process group if there is one, else from the launcher."""
    # torch's own getters can raise while the group is being replaced, so read the attribute.
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    group = getattr(getattr(c10d, "_world", None), "default_pg", None)
    if hasattr(group, "rank") and hasattr(group, "size"):
        return group.rank(), group.size()  # type: ignore[union-attr]
    return launcher_rank(os.environ)


def launcher_rank(env: Mapping[str, str]) -> tuple[int | None, int | None]:
    """The rank and world size that a launcher has put in this environment."""
    for rank, world in _RANKS:
        if (found := env_number(rank, env)) is not None:
            return found, env_number(world, env)
    # A batch script is task 0 of SLURM_NTASKS too, though only srun starts the others.
    if (tasks := env_number("SLURM_STEP_NUM_TASKS", env)) is not None:
        return env_number("SLURM_PROCID", env), tasks
    return None, None


def job() -> str:
    """A name that is the same in every rank, on every host."""
    env = os.environ.get
    if name := env("PROFD_JOB"):
        return name
    # Ray first, since one Slurm allocation may hold a Ray cluster that runs many jobs.
    for scheduler, name in (("ray", _ray_job_id()), ("slurm", env("SLURM_JOB_ID"))):
        if name:
            return f"{scheduler}-{name}"
    if (name := env("TORCHELASTIC_RUN_ID")) and name != "none":  # torchrun's default
        return f"torchrun-{name}"
    master = env("MASTER_ADDR")
    if env("KUBERNETES_SERVICE_HOST") and (pod := env("HOSTNAME")):
        # MASTER_ADDR names the first pod in every rank. In that pod itself it may be localhost.
        first = pod if master in (None, "", "localhost", "127.0.0.1") else master
        return f"k8s-{_workload(first or pod)}"
    return f"torch-{master}:{env('MASTER_PORT', '')}" if master else ""


def _ray_job_id() -> str:
    name = os.environ.get("RAY_JOB_ID", "")
    if name == _RAY_NIL_JOB_ID:
        # A pooled worker, which Ray started before the job. It caches its job's id at its first
        # task. Ray's own getters may call into a runtime that is shutting down, so read the cache.
        worker = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
        cached: Any = getattr(worker, "_cached_job_id", None)
        name = str(cached.hex()) if hasattr(cached, "hex") else ""
    return "" if name == _RAY_NIL_JOB_ID else name


def _workload(pod: str) -> str:
    """`bert` from `bert-3`, `bert-worker-3` or `bert-master-0.bert.svc`."""
    name = pod.partition(".")[0]
    if name.isdecimal():  # an address
        return pod
    stem, _, index = name.rpartition("-")
    name = stem if stem and index.isdecimal() else name
    return name.removesuffix("-master").removesuffix("-worker")


def command() -> str:
    return join_command(sys.orig_argv)[:1000]


def join_command(arguments: Sequence[str]) -> str:
    """A setting's value is quoted if it has spaces, so that a passphrase can be masked whole."""
    words = []
    for before, word in zip(("", *arguments), arguments, strict=False):
        name, equals, value = word.partition("=")
        if not equals or len(name.split()) != 1 or (before[:2] == "--" and name[:1] != "-"):
            name, equals, value = "", "", word
        is_value = before.startswith("--") or (equals and before != "-c")
        if is_value and len(value.split()) > 1:
            word = f"{name}{equals}{value!r}"
        words.append(word)
    return " ".join(words)


def is_spawned() -> bool:
    """Whether multiprocessing has started this interpreter, or the fork server it came from."""
    return any(argument.startswith(_SPAWN_COMMANDS) for argument in sys.orig_argv[:12]) or (
        getattr(sys.modules.get("multiprocessing.process"), "_parent_process", None) is not None
    )


def worker_id() -> int | None:
    """Which DataLoader worker this process is, if it is one."""
    info = getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None)
    return getattr(info, "id", None)


def env_number(variable: str, env: Mapping[str, str] = os.environ) -> int | None:
    text = env.get(variable, "")
    return int(text) if text.isdecimal() and len(text) < 10 else None
