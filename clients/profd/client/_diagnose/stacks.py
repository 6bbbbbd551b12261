"""Reads each process's stacks from its agent, or with py-spy where no agent can answer."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from profd import host
from profd._diagnosis.hangs.frames import describe_stack
from profd._diagnosis.hangs.ranks import GIL_HELD, STOPPED
from profd.client._client import Client, as_selector
from profd.client._diagnose import outside
from profd.client._diagnose.hang_diagnosis import (
    FROM_AGENT,
    FROM_PY_SPY,
    HangDiagnosis,
    ProcessSnapshot,
    diagnose,
)
from profd.client._diagnose.local import has_local_pids
from profd.client._outside.process_tree import HostProcess, possible_trainers, process_tree
from profd.model import (
    Death,
    Denied,
    NoAgent,
    Process,
    ProcessStacks,
    ProfdError,
    Selector,
)
from profd.model._checks import as_type
from profd.model._postmortems import WORKER

if TYPE_CHECKING:
    from profd.client._hosts.fleet import Fleet

_ABSENT = "It has ended, has no agent that can answer, or is on another host: see --hosts."
_PY_SPY_THREADS = 8


def diagnose_hang(source: Client | Fleet, who: int | Selector | None = None) -> HangDiagnosis:
    """Read every thread's stack in a job, and find the ranks that hold the others up.

    On this host, py-spy reads a process that has no agent or whose agent cannot answer. `who` may
    be left out only with a fleet.
    """
    # Not `check_arguments`, which would need the fleet's code imported for a local job too.
    who = as_type("who", who, int | Selector | None)
    if not isinstance(source, Client):
        from profd.client._hosts.fleet import Fleet

        found = as_type("source", source, Client | Fleet).stacks(who)
    else:
        selector = as_selector(Selector() if who is None else who)
        found = source.stacks(selector) if source.address else _local_stacks(source, selector)
    with ThreadPoolExecutor(_PY_SPY_THREADS) as pool:
        snapshots = list(pool.map(lambda stacks: _snapshot(source, stacks), found))
        local = [has_local_pids(source, each.process.host) for each in found]
        found = list(pool.map(outside.complete, found, snapshots, local))
    snapshots = [
        replace(snapshot, threads=each.threads) if snapshot.threads else snapshot
        for snapshot, each in zip(snapshots, found, strict=True)
    ]
    living = [each.process for each in found if each.process.pid]
    return diagnose(snapshots, found, _deaths_beside(source, living))


def locate_with_py_spy(pid: int) -> str:
    """A sentence that says where a local process is, for when its agent does not answer."""
    try:
        threads, _ = outside.read_threads(pid, prefer_gil_holder=True)
    except ProfdError as error:
        return str(error) if host.is_alive(pid) else "The process has ended."
    if not threads:
        return "It runs no Python."
    return f"py-spy sees it in {describe_stack(threads[0].frames)}."


def _deaths_beside(source: Client | Fleet, living: list[Process]) -> Sequence[Death]:
    """The deaths in the run that these ranks belong to, if some of its ranks are missing."""
    process = next((each for each in living if (each.world_size or 0) > len(living)), None)
    if process is None or all(each.step and not (each.stalled or each.stale) for each in living):
        return ()
    pids = {each.pid for each in living}  # one may have died since
    with suppress(ProfdError):  # the living ranks tell something without them
        who = Selector(jobs=(process.job,)) if process.job else None
        for postmortem in source.postmortems(who, limit=1):
            others = (death for death in postmortem.processes if death.pid not in pids)
            ranks = {death.rank for death in others if death.role != WORKER}
            is_alike = any(death.world_size == process.world_size for death in postmortem.processes)
            began = min(death.time for death in postmortem.processes)
            # A run that torchrun has restarted has its dead ranks' numbers in use again.
            if (
                is_alike
                and ranks.isdisjoint(each.rank for each in living)
                and process.started < began
            ):
                return postmortem.processes
    return ()


def _local_stacks(client: Client, selector: Selector) -> list[ProcessStacks]:
    """The agents' stacks, with an empty entry for each process that only py-spy can read."""
    try:
        return _find_missing_ranks(client.stacks(selector), selector.pids)
    except (NoAgent, Denied):
        if not selector.pids:
            raise
    found: list[ProcessStacks] = []
    for pid in dict.fromkeys(selector.pids):
        try:
            found += client.stacks(replace(selector, pids=(pid,)))
        except (NoAgent, Denied):
            found += [ProcessStacks(process=process) for process in _ranks_in_tree(pid)]
    wanted = [each for each in found if not selector.ranks or each.process.rank in selector.ranks]
    return _find_missing_ranks(wanted or found, selector.pids)


def _find_missing_ranks(
    found: list[ProcessStacks], launchers: Sequence[int]
) -> list[ProcessStacks]:
    """A rank that hung before the daemon started never connected, but is under its launcher."""
    if all(each.process.pid for each in found):
        return found
    by_rank = {
        process.rank: ProcessStacks(process=replace(process, stale=True))
        for launcher in launchers
        for process in _ranks_in_tree(launcher)
    }
    return [each if each.process.pid else by_rank.get(each.process.rank, each) for each in found]


def _ranks_in_tree(pid: int) -> list[Process]:
    """The ranks under a launcher, or else the process itself, found without their agents."""
    tree = process_tree(pid)
    ranks: dict[int, HostProcess] = {}
    for process in possible_trainers(tree):
        above = (ranks[ancestor] for ancestor in process.ancestors if ancestor in ranks)
        if process.has_torch and all(ancestor.rank != process.rank for ancestor in above):
            ranks[process.pid] = process
    hostname = socket.gethostname()
    return [Process(pid=p.pid, rank=p.rank, host=hostname) for p in ranks.values() or tree[:1]]


def _snapshot(source: Client | Fleet, stacks: ProcessStacks) -> ProcessSnapshot:
    process = stacks.process
    snapshot = ProcessSnapshot(pid=process.pid, rank=process.rank, host=process.host)
    if stacks.threads:
        return replace(
            snapshot,
            step=process.step,
            since_step_s=process.since_step_s,
            stepping=bool(process.step) and not process.stalled,
            source=FROM_AGENT,
            threads=stacks.threads,
        )
    if not process.pid:
        return replace(snapshot, problem=_ABSENT)
    if stacks.ending:
        return replace(snapshot, source=FROM_AGENT)
    if not has_local_pids(source, process.host):
        advice = f"Run `profctl stacks --pid {process.pid}` on {process.host}, to use py-spy."
        return replace(
            snapshot, unresponsive=GIL_HELD, problem=f"Its agent is not answering. {advice}"
        )
    unresponsive = STOPPED if host.is_stopped(process.pid) else GIL_HELD if process.stale else ""
    try:
        threads, gil_held = outside.read_threads(
            process.pid, prefer_gil_holder=unresponsive == GIL_HELD
        )
    except ProfdError as error:
        preface = "Its agent is not answering, so py-spy was tried. " if process.stale else ""
        return replace(snapshot, unresponsive=unresponsive, problem=f"{preface}{error}")
    unresponsive = "" if unresponsive == GIL_HELD and not gil_held else unresponsive
    return replace(snapshot, source=FROM_PY_SPY, unresponsive=unresponsive, threads=threads)
