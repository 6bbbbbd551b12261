"""Names, for a hang's incident, the ranks, threads and children that the job is waiting for."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence

from msgspec.structs import replace

from profd import host
from profd._diagnosis.deaths.order import with_the_dead
from profd._diagnosis.hangs.chain import with_chains
from profd._diagnosis.hangs.explanation import Hang, explain_hang
from profd._diagnosis.hangs.ranks import GIL_HELD, STOPPED, Rank
from profd.daemon._agents.registry import Agent, Registry
from profd.daemon._deaths.deaths import Deaths
from profd.model import Incident, ProcessStacks

_SHARED_S = 2.0
"""The ranks of a job report one hang at about the same time, and share one reading."""
_SETTLE_S = 0.2


class Hangs:
    def __init__(self, registry: Registry, deaths: Deaths) -> None:
        self._registry = registry
        self._deaths = deaths
        self._readings: dict[frozenset[Agent], tuple[float, asyncio.Future[Hang]]] = {}

    async def explain(self, incident: Incident, ranks: list[Agent]) -> Incident:
        """`ranks` are those of its job on this host."""
        now = time.monotonic()
        self._readings = {k: v for k, v in self._readings.items() if now - v[0] < _SHARED_S}
        if (job := frozenset(ranks)) not in self._readings:
            self._readings[job] = now, asyncio.ensure_future(self._read(ranks))
        hang = await asyncio.shield(self._readings[job][1])
        return replace(incident, culprits=hang.culprits, finding=hang.finding)

    async def _read(self, agents: list[Agent]) -> Hang:
        await asyncio.sleep(_SETTLE_S)  # a collective counts once it has lasted a second
        await self._registry.refresh(agents)
        found = await asyncio.gather(*map(self._deaths.stacks, agents))
        ranks = with_the_dead(map(_rank, found), found, self._deaths.beside(agents[0]))
        return await asyncio.to_thread(_explain, ranks, found)


def _explain(ranks: list[Rank], found: Sequence[ProcessStacks]) -> Hang:
    hang = explain_hang(ranks)
    if not (hang.kind or hang.culprits):  # the incident has its own rank's stack
        hang = Hang()
    return with_chains(hang, {each.process.rank or 0: each for each in found})[0]


def _rank(stacks: ProcessStacks) -> Rank:
    process = stacks.process
    frames = next((thread.frames for thread in stacks.threads if thread.training), ())
    condition = (STOPPED if host.is_stopped(process.pid) else GIL_HELD) if process.stale else ""
    return Rank(
        process.rank or 0,
        stacks.collectives,
        frames,
        condition,
        step=process.step if stacks.threads else None,
        is_stepping=bool(stacks.threads and process.step and not process.stalled),
        gauges=process.gauges,
    )
