"""Resolves a selector to agents, or raises an error that says why it matches none."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from profd import host
from profd.agent._process import identity
from profd.agent._shared.paths import BOOT_FOLDER
from profd.daemon._agents.registry import TOO_OLD, Agent, Registry
from profd.model import (
    Denied,
    NoAgent,
    NotFound,
    ProfdError,
    Role,
    Selector,
    Target,
    check_selector,
    jobs,
)

STARTING_S = 20.0
"""How long after its start a process with an agent is given to import torch and start its ranks."""
_CONNECTING_S = 2.0
"""How long after its start a process is given to connect its agent."""
_MAX_LOCAL_RANKS = 4096
_HERE = "on this host"
_ABSENT = "It has ended, is still starting, or has no agent"
_ELSEWHERE = ", or it runs on another host. Add --hosts, or leave it out with --ranks."


class Selection(NamedTuple):
    agents: list[Agent]
    """The selected agents in the order of their ranks, each with a fresh status."""
    absent: list[Target]
    """A failed target for each rank that was selected but has no agent here."""

    @property
    def is_checking(self) -> bool:
        return any(agent.process.build_check == "running" for agent in self.agents)


async def select(registry: Registry, selector: Selector, directory: Path) -> Selection:
    check_selector(selector)
    if not selector.pids or not all(pid in registry.agents for pid in selector.pids):
        await registry.wait_for_reconnects()
    expected: set[int] = set()
    if selector.pids:
        agents: dict[int, Agent] = {}
        for pid in dict.fromkeys(selector.pids):
            found = await _find(registry, pid, directory)
            agents.update({agent.pid: agent for agent in found})
            expected |= _expected_ranks(found, pid)
    else:
        agents = {a.pid: a for a in _parents_first(list(registry.agents.values()))}
        _refuse_too_old(
            agent
            for agent in registry.too_old.values()
            if not agents or {agent.process.job, *agent.process.job_ids} & set(selector.jobs)
        )
    await registry.refresh(a for a in agents.values() if a.process.role is not Role.WORKER)
    processes = [agent.process for agent in agents.values()]
    if selector.jobs or not selector.pids:
        processes = jobs.choose_job(processes, selector.jobs, _HERE)
    if not selector.pids:
        expected = set(jobs.expected_ranks(processes))
    processes = jobs.keep_ranks(processes, selector, _HERE)
    advice = ". `profctl list` shows the ranks." if selector.pids else _ELSEWHERE
    absent = jobs.missing_targets(processes, selector.ranks or expected, _ABSENT + advice)
    return Selection([agents[process.pid] for process in processes], absent)


async def _find(registry: Registry, pid: int, directory: Path) -> list[Agent]:
    """The agents that a pid stands for. Waits for them while the process is still starting."""
    own = registry.agents.get(pid)
    if own is not None and own.process.role is Role.TRAINER:
        return [own]
    await registry.wait_for_reconnects()
    while True:
        if (start_time := host.start_time(pid)) is None:
            raise NotFound(
                f"There is no process {pid}. `profctl list` shows the ones that can be captured."
            )
        _refuse_too_old(a for a in registry.too_old.values() if pid in (a.pid, *a.ancestors))
        process_tree = [*registry.descendants_of(pid), *filter(None, [registry.agents.get(pid)])]
        await registry.refresh(process_tree)
        agents = _trainers_in(pid, process_tree)
        age = host.age(start_time)
        max_age = STARTING_S
        if not process_tree:
            max_age = _CONNECTING_S * (4 if _started_by_profctl(pid) else 1)
        if agents and (age >= max_age or not _ranks_still_starting(agents, pid)):
            return agents
        if age >= max_age:
            raise await asyncio.to_thread(_no_agent_error, pid, process_tree, directory)
        await registry.wait_for_change(min(max_age - age, 0.5))


def _refuse_too_old(agents: Iterable[Agent]) -> None:
    if agent := next(iter(agents), None):
        raise NoAgent(f"Process {agent.pid} cannot be profiled: {TOO_OLD}.")


def _trainers_in(pid: int, process_tree: list[Agent]) -> list[Agent]:
    """The process itself if it is a trainer. Otherwise, the ranks among its descendants."""
    own = next((agent for agent in process_tree if agent.pid == pid), None)
    if own is not None and own.process.role is Role.TRAINER:
        return [own]
    if own is not None and own.process.role is Role.WORKER:
        trainer = f"--pid {own.ancestors[0]}" if own.ancestors else "its trainer's pid"
        raise NoAgent(f"Process {pid} is a DataLoader worker. Use {trainer} with --workers.")
    usable = {a.pid: a for a in _parents_first(process_tree) if jobs.can_train(a.process)}
    ranks = jobs.ranks_among([agent.process for agent in usable.values()])
    if below := [usable[process.pid] for process in ranks if process.pid != pid]:
        return below
    return [agent for agent in usable.values() if usable.keys().isdisjoint(agent.ancestors)]


def _parents_first(agents: list[Agent]) -> list[Agent]:
    return sorted(agents, key=lambda agent: len(agent.ancestors))


def _expected_ranks(agents: list[Agent], launcher: int) -> set[int]:
    """The ranks that a launcher such as torchrun starts here, from its first rank's variables."""
    children = (agent for agent in agents if agent.pid != launcher)
    lowest = min(children, key=lambda agent: agent.process.rank or 0, default=None)
    # A "launcher" that has LOCAL_RANK itself is only a wrapper script around one rank.
    if lowest is None or "LOCAL_RANK" in host.environment(launcher):
        return set()
    variables = host.environment(lowest.pid)
    try:
        first = int(variables["RANK"]) - int(variables["LOCAL_RANK"])
        count = min(int(variables["LOCAL_WORLD_SIZE"]), _MAX_LOCAL_RANKS)
        # A job may number its ranks differently from its launcher.
        agreed = int(variables["RANK"]) == lowest.process.rank and first >= 0
    except (KeyError, ValueError):
        return set()
    return set(range(first, first + count)) if agreed else set()


def _ranks_still_starting(agents: list[Agent], launcher: int) -> bool:
    """Whether to wait for more ranks, which import torch at different speeds.

    Once any rank has taken a step, the job is no longer waiting for the others, so neither do we.
    """
    if any(agent.process.step for agent in agents):
        return False
    return not _expected_ranks(agents, launcher) <= {agent.process.rank for agent in agents}


def _started_by_profctl(pid: int) -> bool:
    return BOOT_FOLDER in host.environment(pid).get("PYTHONPATH", "")


def _may_be_python(pid: int) -> bool:
    """Whether the process has Python in its memory map, or its map may not be read."""
    maps = host.proc_file(pid, "maps")
    return "python" in maps if maps else bool(host.command(pid))  # a kernel thread has neither


def _no_agent_error(pid: int, process_tree: list[Agent], directory: Path) -> ProfdError:
    if process_tree:
        return NoAgent(
            f"Process {pid} has an agent, but neither it nor a trainer under it has imported "
            "torch. If the job is still starting, try again in a moment."
        )
    owner = host.owner(pid)
    if owner is not None and owner != os.geteuid():
        return Denied(
            f"Process {pid} belongs to user {owner}, and has no agent connected to this daemon. "
            "Run profctl as that user."
        )
    variables = host.environment(pid)
    job_directory = variables.get("PROFD_DIR")
    if identity.disabled(variables):
        hint = "It was started with PROFD_DISABLE set. Start it without that, or use --sample."
    elif job_directory and os.path.realpath(job_directory) != os.path.realpath(directory):
        hint = f"It was started with PROFD_DIR={job_directory}. Set the same here."
    elif _started_by_profctl(pid):
        hint = (
            "It was started by `profctl run`, so it may have been stopped or holding the GIL since "
            f"this daemon started: `profctl stacks --pid {pid}` shows that. Or it is not Python "
            "3.10 or newer, or ignores PYTHONPATH (-I, -E or -S). Then add "
            "`import profd.agent.auto` to it, or trigger with --attach or --sample."
        )
    elif not _may_be_python(pid):
        hint = (
            "It is not Python, so check the pid with `pgrep -af python`. If the job runs under it, "
            "trigger with --attach or --sample, and next time start that with `profctl run`."
        )
    else:
        hint = (
            f"`profctl trigger --pid {pid} --attach` loads one into it, and --sample profiles it "
            "from outside. Next time, start it with `profctl run -- python ...`, or add "
            "`import profd.agent.auto` to it."
        )
    return NoAgent(f"Process {pid} has no profd agent. {hint}")
