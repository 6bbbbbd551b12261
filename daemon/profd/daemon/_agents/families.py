"""Reads a process that takes no steps, together with its descendants."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from profd._diagnosis.hangs import family
from profd.daemon._agents import queries
from profd.daemon._agents.registry import Agent
from profd.model import Death, Process, ProcessStacks
from profd.model._postmortems import CLEAN

_DEAD_CHILDREN = 8
_WORKS_AHEAD_S = 60.0


async def read(
    agent: Agent, agents: Mapping[int, Agent], dead: Iterable[Death], collectives: bool
) -> ProcessStacks:
    """`agents` and `dead` are all that the daemon knows of. `agent.process` must be fresh."""
    children = await asyncio.to_thread(family.descendants, agent.pid)
    look = await asyncio.to_thread(family.Look, [agent.pid, *(child.pid for child in children)])
    calls: dict[int, Mapping[int, str]] = {}

    async def read_child(child: Process) -> ProcessStacks:
        if (own := agents.get(child.pid)) is None:
            return ProcessStacks(process=child)
        threads, calls[child.pid] = await queries.threads(own, queries.STALE_TIMEOUT_S, waits=True)
        return replace(threads, process=replace(child, stale=own.process.stale))

    own = (
        queries.stacks(agent, True)
        if collectives
        else queries.threads(agent, queries.ANSWER_TIMEOUT_S, True)
    )
    (stacks, calls[agent.pid]), below = await asyncio.gather(
        own, asyncio.gather(*map(read_child, children))
    )
    unreaped = await asyncio.to_thread(family.failed_children, agent.pid)
    by_pid = {each.pid: each for each in (*unreaped, *(d for d in dead if _was_child(d, agent)))}
    ended = list(map(family.dead_child, by_pid.values()))[-_DEAD_CHILDREN:]
    whole = await asyncio.to_thread(
        look.complete, replace(stacks, children=(*below, *ended)), calls
    )
    return whole if stacks.threads else replace(whole, threads=())  # a client tries py-spy


def _was_child(death: Death, agent: Agent) -> bool:
    """And failed shortly before the running step, or in it. Pools end theirs with SIGTERM."""
    process = agent.process
    since = process.answered - process.since_step_s if process.since_step_s else process.started
    has_failed = death.cause != CLEAN and not death.may_be_clean and death.signal != signal.SIGTERM
    return agent.pid in death.ancestors and has_failed and death.time > since - _WORKS_AHEAD_S
