"""Finds the agents that a user means, or says why there are none."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path

from profd.agent._process import BOOT
from profd.daemon import _proc
from profd.daemon._registry import Agent, Registry
from profd.model import Denied, NoAgent, NotFound, ProfdError, Role, Selector, check_selector

STARTING_S = 20.0
"""A process younger than this may simply not have got to its agent, or to torch, yet."""
_CONNECTING_S = 2.0
_LAUNCHER = re.compile(
    r"torchrun\b|torch\.distributed\.(run|launch)\b|accelerate launch|/deepspeed "
)


async def select(registry: Registry, selector: Selector, directory: Path) -> list[Agent]:
    """The agents, with a fresh status, in the order of their ranks."""
    check_selector(selector)
    if not all(pid in registry.agents for pid in selector.pids):
        await registry.gathered()
    chosen: dict[int, Agent] = {}
    for pid in dict.fromkeys(selector.pids):
        chosen.update({agent.pid: agent for agent in await _find(registry, pid, directory)})
    await registry.refresh(chosen.values())
    return sorted(chosen.values(), key=lambda agent: (agent.process.rank or 0, agent.pid))


async def _find(registry: Registry, pid: int, directory: Path) -> list[Agent]:
    own = registry.agents.get(pid)
    if own is not None and own.process.role is Role.TRAINER:
        return [own]
    await registry.gathered()
    while True:
        if (found := _proc.stat(pid)) is None:
            raise NotFound(
                f"There is no process {pid}. `profctl list` shows the ones that can be captured."
            )
        family = [*registry.under(pid), *filter(None, [registry.agents.get(pid)])]
        await registry.refresh(family)
        if agents := _meant(pid, family):
            return agents
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - found.started
        patience = STARTING_S if family else _CONNECTING_S
        if age >= patience:
            raise _why_none(pid, family, directory)
        await registry.changed(min(patience - age, 0.5))


def _meant(pid: int, family: list[Agent]) -> list[Agent]:
    own = next((agent for agent in family if agent.pid == pid), None)
    if own is not None and own.process.role is Role.TRAINER:
        return [own]
    if own is not None and own.process.role is Role.WORKER:
        trainer = f"--pid {own.ancestors[0]}" if own.ancestors else "its trainer's pid"
        raise NoAgent(f"Process {pid} is a DataLoader worker. Use {trainer} with --workers.")
    usable = [
        agent
        for agent in family
        if agent.process.torch_version or agent.process.refusal or agent.process.stale
        if agent.process.role is not Role.WORKER and not _LAUNCHER.search(agent.process.command)
    ]
    below = [agent for agent in usable if agent is not own]
    trainers = [agent for agent in below if agent.process.role is Role.TRAINER]
    # A rank that has yet to take a step belongs too, unless it only inherited the number.
    ranks: dict[int | None, Agent] = {}
    for agent in sorted(usable, key=lambda a: (a not in trainers, len(a.ancestors))):
        ranks.setdefault(agent.process.rank, agent)
    starting = [a for rank, a in ranks.items() if rank is not None and a in below]
    if trainers or starting:
        return list({*trainers, *starting})
    pids = {agent.pid for agent in usable}
    return [agent for agent in usable if pids.isdisjoint(agent.ancestors)]


def _why_none(pid: int, family: list[Agent], directory: Path) -> ProfdError:
    if family:
        return NoAgent(
            f"Process {pid} has an agent, but neither it nor a trainer under it has imported "
            "torch. If the job is still starting, try again in a moment."
        )
    owner = _proc.owner(pid)
    if owner is not None and owner != os.geteuid():
        return Denied(
            f"Process {pid} belongs to user {owner}, and has no agent connected to this daemon. "
            "Run profctl as that user."
        )
    started_with = _proc.environment(pid)
    theirs = started_with.get("PROFD_DIR")
    if started_with.get("PROFD_DISABLE", "") not in ("", "0"):
        hint = "It was started with PROFD_DISABLE set. Start it without that."
    elif theirs and os.path.realpath(theirs) != os.path.realpath(directory):
        hint = f"It was started with PROFD_DIR={theirs}. Set the same here."
    elif os.path.dirname(BOOT) in started_with.get("PYTHONPATH", ""):
        hint = (
            "It was started by `profctl run`, so it is not Python 3.10 or newer, it ignores "
            "PYTHONPATH (-I, -E or -S), or it is stopped. Add `import profd.agent.auto` to it."
        )
    else:
        hint = "Start it with `profctl run -- python ...`, or add `import profd.agent.auto` to it."
    return NoAgent(f"Process {pid} has no profd agent. {hint}")
