"""Attaching: chooses the running processes that need an agent, and injects one into each.

Only the client attaches, with the user's own rights. The daemon never does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic, sleep

from msgspec import Struct

from profd import host
from profd.client._client import Client, require_local
from profd.client._outside.attach.load import Blocked, check_attachable, load_agent
from profd.client._outside.checks import select_by_pid
from profd.client._outside.process_tree import HostProcess, possible_trainers, process_tree
from profd.client._outside.ptrace_rights import check_rights
from profd.model import NoAgent, NotFound, Options, ProfdError, Role, Selector, check_options, jobs
from profd.model._checks import check_arguments

_DEFAULT_TIMEOUT_S = 20.0
_OPTIONAL_WAIT_S = 1.0
"""How long to wait for a sleeping process that is not required, once another has its agent."""
_FIRST_STEPS = 10
_FIRST_STEPS_WAIT_S = 1.0
_MAX_THREADS = 64


class AttachResult(Struct, frozen=True, kw_only=True):
    attached: tuple[int, ...] = ()
    """The pids that now have an agent, and had none before."""
    failures: tuple[tuple[int, ProfdError], ...] = ()
    """Each pid that should have got an agent and did not, with the error."""


@check_arguments
def attach(
    client: Client,
    who: int | Selector,
    options: Options | None = None,
    on_message: Callable[[str], None] = lambda text: None,
) -> AttachResult:
    """Inject the agent into a job on this host that was started without it.

    `who` gives the pids of the job or of its launcher, and optionally ranks. Of `options`, those
    of the capture to come, this uses `workers` and `timeout_s`. `on_message` gets sentences of
    progress. Raises unless at least one selected trainer has an agent afterwards.
    """
    require_local(client, "Attaching")
    selector = select_by_pid(who, "--attach")
    check_options(options := options or Options())
    known = {process.pid: process for process in client.processes()}
    selected: dict[int, HostProcess] = {}
    for pid in selector.pids:
        # A trainer's pid selects that trainer, and not any trainers under it.
        alone = pid in known and known[pid].role is Role.TRAINER
        chosen = _choose(process_tree(pid), selector.ranks, options.workers, pid in known)
        selected.update({p.pid: p for p in chosen if not alone or p.is_worker or p.pid == pid})
    wanted = [process for process in selected.values() if process.pid not in known]
    has_agent = any(not process.is_worker for process in selected.values() if process.pid in known)
    if not wanted:
        return AttachResult()
    timeout_s = options.timeout_s or _DEFAULT_TIMEOUT_S
    on_message(f"Attaching to {_name_pids(wanted)}.")
    errors = _ParallelAttach(client.settings.directory, wanted, timeout_s, has_agent).run()
    loaded = [process for process in wanted if process.pid not in errors]
    if not has_agent and all(process.is_worker for process in loaded):
        # A child's failure is more informative than that of a parent that only waits for it.
        raise min(reversed(errors.values()), key=lambda error: isinstance(error, Blocked))
    failures = tuple(
        (pid, error)
        for pid, error in errors.items()
        if not isinstance(error, Blocked) or _is_required(selected[pid], wanted)
    )
    for _, error in failures:
        on_message(str(error))
    if loaded:
        on_message(
            f"The agent is now in {_name_pids(loaded)}. It stays there, and counts steps from now."
        )
        _wait_for_agents(client, loaded, timeout_s)
    return AttachResult(attached=tuple(process.pid for process in loaded), failures=failures)


def _name_pids(processes: list[HostProcess]) -> str:
    pids = ", ".join(str(process.pid) for process in processes)
    return f"pids {pids}" if len(processes) > 1 else f"pid {pids}"


def _choose(
    tree: list[HostProcess], ranks: Sequence[int], with_workers: bool, has_agent: bool
) -> list[HostProcess]:
    """The processes of the tree that should have an agent."""
    root = tree[0]
    if root.is_worker:
        parent = next(iter(host.ancestors(root.pid)), "PARENT")
        raise NoAgent(
            f"Process {root.pid} is a DataLoader worker. Use --pid {parent} with --workers."
        )
    trainers = [process for process in possible_trainers(tree) if process.has_torch]
    if not trainers and not has_agent:
        for process in tree:
            if not process.maps and host.is_alive(process.pid):
                check_rights(process.pid)
        if len(tree) == 1:
            check_attachable(root)
        raise NoAgent(
            f"Neither process {root.pid} nor any under it is a Python job that has imported torch. "
            "If it is still starting, try again. --sample needs no torch."
        )
    # If the launcher did not number a process, its rank is known only once it has an agent.
    present = jobs.format_ranks(process.rank for process in trainers if process.rank is not None)
    trainers = [process for process in trainers if not ranks or process.rank in (None, *ranks)]
    if present and not trainers:
        raise NotFound(
            f"Process {root.pid} has no rank {jobs.format_ranks(ranks)}. It has {present}."
        )
    pids = {process.pid for process in trainers}
    workers = (p for p in tree if p.is_worker and not pids.isdisjoint(p.ancestors))
    return [*trainers, *(workers if with_workers else ())]


def _is_required(process: HostProcess, processes: list[HostProcess]) -> bool:
    """Whether it is a worker or a rank's main process.

    Any other may be a parent that only waits, or part of an idle pool, and might never wake up.
    """
    if process.is_worker:
        return True
    same_rank = (other for other in processes if other.rank == process.rank)
    return process.rank is not None and not any(p.pid in process.ancestors for p in same_rank)


class _ParallelAttach:
    """Attaches to all processes at once. Ranks wait for each other, so pauses in turn add up."""

    def __init__(
        self, directory: Path, processes: list[HostProcess], timeout_s: float, has_agent: bool
    ) -> None:
        self._directory = directory.absolute()
        self._processes = processes
        self._timeout_s = timeout_s
        self._first_success = monotonic() if has_agent else None
        self._abandoned = False

    def run(self) -> dict[int, ProfdError]:
        """Returns the error of each process that did not get the agent."""
        with ThreadPoolExecutor(_MAX_THREADS) as pool:
            try:
                errors = list(pool.map(self._attach, self._processes))
            finally:
                self._abandoned = True
        return {p.pid: error for p, error in zip(self._processes, errors, strict=True) if error}

    def _attach(self, process: HostProcess) -> ProfdError | None:
        deadline = monotonic() + self._timeout_s
        required = _is_required(process, self._processes)
        wakeups = host.wakeups(process.pid)

        def should_give_up() -> bool:
            if self._abandoned or monotonic() > deadline:
                return True
            if required or monotonic() < (self._first_success or deadline) + _OPTIONAL_WAIT_S:
                return False
            return host.state(process.pid) == "sleeping" and host.wakeups(process.pid) == wakeups

        try:
            load_agent(process, self._directory, should_give_up)
        except ProfdError as error:
            return error
        if not process.is_worker:
            self._first_success = self._first_success or monotonic()
        return None


def _wait_for_agents(client: Client, loaded: list[HostProcess], timeout_s: float) -> None:
    """Waits until the new agents have connected, and then briefly for their first steps.

    Those steps show which processes train, and how long a step takes without a profiler.
    """
    deadline, connected = monotonic() + timeout_s, False
    while monotonic() < deadline:
        known = {process.pid: process for process in client.processes()}
        found = [known.get(process.pid) for process in loaded if host.is_alive(process.pid)]
        if all(p and (p.torch_version or p.refusal) for p in found):
            if all(p and (p.role is Role.WORKER or p.step >= _FIRST_STEPS) for p in found):
                return
            if not connected:
                deadline, connected = monotonic() + _FIRST_STEPS_WAIT_S, True
        sleep(0.02)
