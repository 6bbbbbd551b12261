"""The processes of one command, and which of them are its job."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection

from msgspec.structs import replace

from profd import host
from profd.agent._recorders.ring import layout
from profd.agent._recorders.ring.memory import SharedMemory
from profd.daemon._agents import goodput
from profd.daemon._agents.registry import Agent
from profd.daemon._captures.held_steps import HeldStep, HeldSteps
from profd.model import Process, Role, jobs

_DEVICE_PEAK = "device_peak_bytes"


class Member:
    """It keeps what the daemon otherwise drops when a process ends."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.ring: SharedMemory | None = None
        self.joined = time.time()
        self.left: float | None = None
        """Both are in Unix time. A process's own start may be that of a shell which it replaced."""
        self._last = agent.process

    @property
    def process(self) -> Process:
        """A rank that has left its group no longer knows its number."""
        now, last = self.agent.process, self._last
        if now.rank is None and last.rank is not None:
            now = replace(now, rank=last.rank, world_size=last.world_size)
        return now

    @property
    def steps(self) -> int:
        """How many it has taken. The ring knows of those that it died too soon to report."""
        if self.agent.process.role is Role.WORKER:
            return 0
        return max(self.agent.process.step, self.ring.last_step() if self.ring else 0)

    def update(self) -> None:
        self._last, self.ring = self.process, self.agent.ring or self.ring

    async def held(self, marks: int = layout.MARKS) -> list[HeldStep]:
        """The whole steps among its ring's newest marks."""
        if self.ring is None:
            return []
        return (await asyncio.to_thread(HeldSteps, self.ring, marks, self.left)).ended

    async def read(self) -> None:
        """A process that is killed hands nothing over, so ask now and then."""
        agent = self.agent
        peak = (await asyncio.to_thread(host.status_field, agent.pid, "VmHWM")).removesuffix(" kB")
        await agent.refresh()
        self.update()
        on_device = (int(each.value) for each in agent.process.gauges if each.name == _DEVICE_PEAK)
        agent.peak_bytes = max(agent.peak_bytes, int(peak or 0) << 10)
        agent.device_peak_bytes = max([agent.device_peak_bytes, *on_device])
        if self.left is None:
            goodput.refresh(agent)


class Members:
    def __init__(self, ranks: Collection[int]) -> None:
        self.ranks = ranks
        """Those that were asked for. Empty means all."""
        self.had_agent = self.had_torch = False
        self.earlier = 0
        """How many processes took steps, and had ended before the job's last one started."""
        self._all: dict[tuple[int, float], Member] = {}
        """By pid and start time."""

    def add(self, agent: Agent) -> None:
        """After an exec or a lost connection, it takes the earlier agent's place."""
        self._all[agent.pid, agent.start_time], self.had_agent = Member(agent), True
        self.update(agent)

    def update(self, agent: Agent) -> None:
        if (member := self._all.get((agent.pid, agent.start_time))) is not None:
            member.update()
            self.had_torch |= bool(agent.process.torch_version)

    def remove(self, agent: Agent) -> None:
        """One that has taken steps stays."""
        key = (agent.pid, agent.start_time)
        if (member := self._all.get(key)) is not None and member.agent is agent:
            member.left = time.time()
            if not member.steps:
                del self._all[key]

    def trainers(self) -> list[Member]:
        """Of jobs that ran one after another, only the last one's. Each ring is 33 MB."""
        found = {key: member for key, member in self._all.items() if member.steps}
        newest = max((member.joined for member in found.values()), default=0)
        for key, member in list(found.items()):
            if member.left is not None and member.left < newest:
                del self._all[key], found[key]
                self.earlier += 1
        return sorted(found.values(), key=_order)

    def candidates(self) -> list[Member]:
        """The living trainers and ranks. With none, the outermost processes that have torch."""
        living = (each for each in self._all.values() if each.left is None)
        usable = {
            each.agent.pid: each
            for each in sorted(living, key=lambda each: len(each.agent.ancestors))
            if jobs.can_train(each.process)
        }
        ranks = jobs.ranks_among([each.process for each in usable.values()])
        outermost = (m for m in usable.values() if usable.keys().isdisjoint(m.agent.ancestors))
        return self.chosen([usable[each.pid] for each in ranks] or list(outermost))

    def chosen(self, members: list[Member]) -> list[Member]:
        found = (m for m in members if not self.ranks or m.process.rank in self.ranks)
        return sorted(found, key=_order)


def _order(member: Member) -> tuple[int, int]:
    return member.process.rank or 0, member.agent.pid
