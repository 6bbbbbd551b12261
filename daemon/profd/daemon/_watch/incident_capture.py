"""Stores an incident's step, and a normal one before it, from the flight recorders of its job."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakValueDictionary

from msgspec.structs import replace

from profd.agent._recorders.ring.memory import SharedMemory
from profd.daemon._agents.registry import Agent
from profd.daemon._captures.held_steps import HeldStep, HeldSteps, read_back
from profd.daemon._captures.lifecycle import Lifecycle
from profd.model import Incident, Options, ProfdError, jobs
from profd.model._records import INCIDENT_CALLER

MAX_PER_MINUTE = 12
"""For one job. Each is read back and summarised, which takes CPU from the job."""
_MAX_STEPS_BACK = 5
_NORMAL_FACTOR = 1.5
_PEER_WAIT_S = 1.0
_REMEMBERED = 1000


class _Taken(NamedTuple):
    time: float
    steps: dict[tuple[int, float], int]
    """The incident's step, as each process numbers it, by pid and start time."""
    is_hang: bool
    capture_id: str


class IncidentCapture:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._taken: deque[_Taken] = deque(maxlen=_REMEMBERED)
        self._deciding: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    async def capture(
        self, incident: Incident, agent: Agent, rings: Mapping[Agent, SharedMemory]
    ) -> Incident:
        """Returns the incident with its capture's id, or with a note on why it has none.

        `rings` are those of the job's ranks on this host. They all report the same slow step, and
        share the first one's capture.
        """
        if incident.kind == "blocked" or (incident.kind == "recompile" and not incident.step):
            return incident  # it belongs to no step
        if agent not in rings:  # as just after a reconnect
            if (ring := await agent.wait_for_ring()) is None:
                return incident
            rings = {**rings, agent: ring}
        job = min((rank.start_time, rank.pid) for rank in rings)
        async with self._deciding.setdefault(job, asyncio.Lock()):
            return await self._capture(incident, agent, rings)

    async def _capture(
        self, incident: Incident, agent: Agent, rings: Mapping[Agent, SharedMemory]
    ) -> Incident:
        key, is_hang = (agent.pid, agent.start_time), incident.kind == "hang"
        earlier = [taken for taken in self._taken if key in taken.steps]
        for taken in earlier:
            if (taken.steps[key], taken.is_hang) == (incident.step, is_hang):
                return replace(incident, capture_id=taken.capture_id)
        if sum(time.monotonic() - taken.time < 60 for taken in earlier) >= MAX_PER_MINUTE:
            return without_capture(
                incident, f"the job has had {MAX_PER_MINUTE} in the last minute."
            )
        oldest = incident.step - _MAX_STEPS_BACK
        held = await asyncio.to_thread(
            read_back, rings[agent], lambda held: held.ended[0].number <= oldest
        )
        if not (steps := _with_normal_step(held, incident)):
            return without_capture(incident, "the flight recorder no longer held the step.")
        count, middle = len(steps), (steps[-1].start + steps[-1].end) // 2 + held.clock_offset
        peers = [other for other in rings if other is not agent]
        patience = 0 if is_hang else _PEER_WAIT_S
        found = await asyncio.gather(*(_step_at(rings[peer], middle, patience) for peer in peers))
        numbers = {agent: incident.step} | {
            peer: number for peer, number in zip(peers, found, strict=True) if number is not None
        }
        ranks = sorted(numbers, key=lambda each: each.process.rank or 0)
        same = len(set(numbers.values())) == 1
        plan = jobs.Plan(
            options=Options(last_steps=count),
            targets=tuple(jobs.target_of(r.process, max(numbers[r] - count + 1, 1)) for r in ranks),
            alignment="" if len(ranks) == 1 else "step" if same else "time",
        )
        try:
            sources = {rank: rings[rank] for rank in ranks}
            capture = await self._lifecycle.trigger(plan, INCIDENT_CALLER, sources)
        except ProfdError as error:
            return without_capture(incident, str(error))
        by_process = {(rank.pid, rank.start_time): numbers[rank] for rank in ranks}
        self._taken.append(_Taken(time.monotonic(), by_process, is_hang, capture.id))
        return replace(incident, capture_id=capture.id)


def _with_normal_step(held: HeldSteps, incident: Incident) -> list[HeldStep]:
    """The incident's step, and those before it back to a normal one."""
    steps = [*held.ended, *filter(None, [held.running])]
    at = next((at for at, step in enumerate(steps) if step.number == incident.step), None)
    if at is None:
        return []
    limit = _NORMAL_FACTOR * 1e6 * (incident.normal_ms or float("inf"))
    earlier = range(at - 1, max(at - 1 - _MAX_STEPS_BACK, -1), -1)
    normal = (index for index in earlier if steps[index].end - steps[index].start <= limit)
    return steps[next(normal, max(at - 1, 0)) : at + 1]


async def _step_at(memory: SharedMemory, unix_ns: int, patience_s: float) -> int | None:
    """The step that a rank was in at this time. It gets a moment to end that step."""
    deadline = time.monotonic() + patience_s
    while True:
        held = await asyncio.to_thread(
            read_back, memory, lambda held: held.ended[0].start + held.clock_offset <= unix_ns
        )
        moment = unix_ns - held.clock_offset
        for step in reversed(held.ended):
            if step.start <= moment < step.end:
                return step.number
        if held.running is None or held.running.start > moment:
            return None
        if time.monotonic() >= deadline:
            return held.running.number
        await asyncio.sleep(0.05)


def without_capture(incident: Incident, why: str) -> Incident:
    return replace(incident, note=f"{incident.note} No capture: {why}".lstrip())
