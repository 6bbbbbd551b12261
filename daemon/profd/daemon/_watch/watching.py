"""Sends each agent its rules, then stores the incidents and streams them to clients."""

from __future__ import annotations

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any
from weakref import WeakValueDictionary

import structlog
from msgspec.structs import replace

from profd._diagnosis.deaths.order import describe_end, describe_place
from profd._diagnosis.incidents.explanation import explain
from profd.agent._recorders.ring.memory import SharedMemory
from profd.daemon._agents import run_log
from profd.daemon._agents.registry import Agent, Registry
from profd.daemon._agents.sanitizing import sanitize, sanitize_frames
from profd.daemon._bus import Bus, Subscription
from profd.daemon._deaths.deaths import Deaths, Outcome
from profd.daemon._memory.workers import Workers
from profd.daemon._store.incidents import IncidentStore, matches
from profd.daemon._tasks import Tasks
from profd.daemon._watch import liveness, memory_levels
from profd.daemon._watch.auto_capture import AutoCapture
from profd.daemon._watch.hangs import Hangs
from profd.daemon._watch.incident_capture import IncidentCapture
from profd.daemon._watch.rules import Rules
from profd.model import Incident, Role, Rule, Selector, Unreachable, jobs, wire
from profd.v1.agent_pb2 import AgentMessage, Caught

INCIDENT_KINDS = ("slow", "gc", "paused", "slowdown", "hang", "recompile", "blocked")
"""Those that an agent may report."""
DEATH, CHANGE, RECOVERY = "death", "change", "recovery"
MAX_INCIDENTS_PER_MINUTE = 200
"""The most incidents accepted from one process. A working agent sends far fewer."""
MAX_ALARM_DELAY_S = 5.0
"""The longest that publishing an incident waits for its capture to start, and for the disk."""
_REMEMBERED_PROBED_HANGS = 1000

log = structlog.get_logger()


class IncidentRouter:
    def __init__(
        self,
        registry: Registry,
        rules: Rules,
        store: IncidentStore,
        auto_capture: AutoCapture,
        incident_capture: IncidentCapture,
        deaths: Deaths,
        bus: Bus,
    ) -> None:
        self.rules = rules
        self._registry = registry
        self._store = store
        self._auto_capture = auto_capture
        self._incident_capture = incident_capture
        self._deaths = deaths
        self._hangs = Hangs(registry, deaths)
        self.workers = Workers(registry)
        self._bus = bus
        self._rules_sent: dict[Agent, list[Rule]] = {}
        self._probes: dict[Agent, tuple[list[Rule], asyncio.Task[None]]] = {}
        """Each probed agent's rules with --hang, and the task that probes it."""
        self._memory_probes: dict[Agent, tuple[list[Rule], asyncio.Task[None]]] = {}
        self._probed_hangs: deque[Incident] = deque(maxlen=_REMEMBERED_PROBED_HANGS)
        self._streams: dict[str, Subscription[Incident]] = {}
        """The clients that follow a rule, by the rule's id."""
        self._unstored: dict[asyncio.Task[None], Incident] = {}
        self._storing: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()
        """By pid. One process's incidents are stored in order, and wait for no other's."""
        self._minute = 0
        self._this_minute: Counter[int] = Counter()
        self._tasks = Tasks()
        rules.on_change = self._on_rules_change

    def follow(self, rule_id: str) -> AsyncIterator[Incident]:
        """Stream a rule's incidents from now on, until the rule is removed."""
        subscription = self._streams[rule_id] = Subscription()

        async def incidents() -> AsyncIterator[Incident]:
            async for incident in subscription:
                yield incident
            if rule_id in self.rules:
                raise Unreachable("The daemon is stopping.")

        return incidents()

    async def incidents(self, selector: Selector, limit: int) -> list[Incident]:
        await self._wait_until_stored(lambda incident: matches(selector, incident))
        return await asyncio.to_thread(self._store.newest, selector, limit)

    async def report(self, agent: Agent, incident: Incident) -> None:
        """One that needs no rule. Those who watch its process hear of it too."""
        rules = tuple(rule.id for rule in self._rules_sent.get(agent, ()))
        await self._store_own(_with_process(replace(incident, rules=rules), agent))

    async def close(self) -> None:
        for stream in self._streams.values():
            stream.put(None)
        await self._tasks.close()

    # The registry calls these three.

    def on_join(self, agent: Agent) -> None:
        self._send_rules(agent, self.rules.for_agent(agent))

    def on_leave(self, agent: Agent) -> None:
        if rules := self._rules_sent.get(agent) or self.rules.matching(agent):
            incident = _with_process(Incident(kind=DEATH, rules=tuple(r.id for r in rules)), agent)
            self._track(self._report_death(incident, self._deaths.outcome(agent)), incident)
        self._send_rules(agent, [])

    def on_message(self, agent: Agent, message: AgentMessage, files: list[int]) -> None:
        if message.HasField("status"):
            self._send_rules(agent, self.rules.for_agent(agent))
        elif message.HasField("caught") and message.caught.incident.kind in INCIDENT_KINDS:
            if (minute := int(time.monotonic() / 60)) != self._minute:
                self._minute, self._this_minute = minute, Counter()
            self._this_minute[agent.pid] += 1
            if self._this_minute[agent.pid] <= MAX_INCIDENTS_PER_MINUTE:
                incident = _sanitize_incident(message.caught)
                if message.caught.HasField("during"):
                    incident = explain(incident, run_log.evidence(message.caught))
                self._record(agent, incident, message.caught.number)

    def _on_rules_change(self) -> None:
        for agent in list(self._registry.agents.values()):
            self._send_rules(agent, self.rules.for_agent(agent))
        for rule_id in [each for each in self._streams if each not in self.rules]:
            self._tasks.spawn(self._end_stream(rule_id))

    async def _end_stream(self, rule_id: str) -> None:
        await asyncio.sleep(0)  # first handle an incident that was sent just before an exit
        await self._wait_until_stored(lambda incident: rule_id in incident.rules)
        if (stream := self._streams.pop(rule_id, None)) is not None:
            stream.put(None)

    async def _wait_until_stored(self, wanted: Callable[[Incident], bool]) -> None:
        """Wait for those of the incidents already received that are `wanted`."""
        if tasks := [task for task, incident in self._unstored.items() if wanted(incident)]:
            await asyncio.wait(tasks)

    def _send_rules(self, agent: Agent, rules: list[Rule]) -> None:
        """Send an agent its rules if they have changed, and probe it while any has --hang."""
        changed = rules != self._rules_sent.pop(agent, [])
        if rules:
            self._rules_sent[agent] = rules
        hangs = [rule for rule in rules if rule.hang_s and agent.process.role is Role.TRAINER]
        if agent in self._probes and self._probes[agent][0] != hangs:
            self._probes.pop(agent)[1].cancel()
        if hangs and agent not in self._probes:
            probe = liveness.probe(agent, hangs, lambda hang: self._record(agent, hang, None))
            self._probes[agent] = (hangs, self._tasks.spawn(probe))
        self._probe_memory(agent, [r for r in rules if r.memory_bytes or r.memory_share])
        if changed:
            timed = (rule for rule in rules if rule.slow_factor or rule.slow_s or rule.hang_s)
            unscoped = [replace(rule, pids=(), jobs=(), ranks=()) for rule in timed]
            agent.connection.send(watch={"rules": wire.fields(unscoped)})

    def _probe_memory(self, agent: Agent, rules: list[Rule]) -> None:
        def report(found: Incident) -> None:
            incident = _with_process(found, agent)
            self._track(self._store_own(incident), incident)

        if agent in self._memory_probes and self._memory_probes[agent][0] != rules:
            self._memory_probes.pop(agent)[1].cancel()
        if rules and agent not in self._memory_probes and not jobs.is_launcher(agent.process):
            probe = memory_levels.probe(agent, rules, self.workers, report)
            self._memory_probes[agent] = (rules, self._tasks.spawn(probe))

    def _record(self, agent: Agent, reported: Incident, number: int | None) -> None:
        """Store and publish an incident, then acknowledge it by the agent's `number` for it.

        `number` is None for a hang that the daemon's own probe found.
        """
        incident = _with_process(reported, agent)
        earlier = [s for s in self._probed_hangs if liveness.is_same_hang(incident, s)]
        if number is None:
            self._probed_hangs.append(incident)
        elif earlier:
            incident = liveness.with_silence_note(incident)
        # Taken now, since the job may exit before its incident is stored.
        rings = {rank: rank.ring for rank in self._ranks_of(agent) if rank.ring is not None}
        self._track(self._store_and_publish(agent, incident, earlier, number, rings), incident)

    def _ranks_of(self, agent: Agent) -> list[Agent]:
        return [a for a in self._registry.agents.values() if a is agent or _same_job(agent, a)]

    def _track(self, storing: Coroutine[Any, Any, None], incident: Incident) -> None:
        task = self._tasks.spawn(storing)
        self._unstored[task] = incident
        task.add_done_callback(self._unstored.pop)

    async def _report_death(self, incident: Incident, outcome: Awaitable[Outcome]) -> None:
        if (found := await outcome) is None:
            return
        postmortem_id, death = found
        incident = replace(
            incident,
            time=death.time,
            rank=death.rank,
            step=death.step or 0,
            duration_ms=(death.since_step_s or 0) * 1e3,
            where=describe_place(death).removeprefix("in "),
            frames=death.frames if death.where_age_s is None else (),
            capture_id=death.capture_id,
            finding=f"{death.label.capitalize()} {describe_end(death).rstrip('.')}.",
            postmortem_id=postmortem_id,
        )
        await self._store_own(incident)

    async def _store_own(self, incident: Incident) -> None:
        """One that no agent has reported, and that needs no capture."""
        try:
            await asyncio.to_thread(self._store.add, incident)
        except OSError as error:
            log.error("store.unwritable", error=str(error))
        self._publish(incident)

    async def _store_and_publish(
        self,
        agent: Agent,
        incident: Incident,
        earlier: list[Incident],
        number: int | None,
        rings: dict[Agent, SharedMemory],
    ) -> None:
        # A hang that the probe has published is published again only for further rules.
        due = not earlier or bool(set(incident.rules).difference(*(s.rules for s in earlier)))

        def publish_once() -> None:
            nonlocal due
            if due:
                due = False
                self._publish(incident)

        # The file system that hangs a job may be the one that holds the store.
        overdue = asyncio.get_running_loop().call_later(MAX_ALARM_DELAY_S, publish_once)
        async with self._storing.setdefault(agent.pid, asyncio.Lock()):
            if not await asyncio.to_thread(self._store.has, incident):
                incident = await self._capture_if_wanted(agent, incident)
                if not incident.capture_id:
                    incident = await self._incident_capture.capture(incident, agent, rings)
                if _is_lasting_hang(incident, agent) and not earlier:
                    incident = await self._hangs.explain(incident, self._ranks_of(agent))
                try:
                    await asyncio.to_thread(self._store.add, incident, earlier)
                except OSError as error:
                    log.error("store.unwritable", error=str(error))
                    number = 0  # not acknowledged, so the agent keeps it for the next daemon
                    note = f"{incident.note} It could not be stored: {error.strerror}."
                    incident = replace(incident, note=note.lstrip())
                publish_once()
        overdue.cancel()
        if number:
            agent.connection.send(filed={"number": number})

    async def _capture_if_wanted(self, agent: Agent, incident: Incident) -> Incident:
        for rule in self._rules_sent.get(agent, ()) if incident.kind == "slowdown" else ():
            if rule.capture_steps and rule.id in incident.rules:
                job = [
                    other
                    for other, rules in self._rules_sent.items()
                    if other is agent or (rule in rules and _same_job(agent, other))
                ]
                return await self._auto_capture.capture(incident, rule, job)
        return incident

    def _publish(self, incident: Incident) -> None:
        detail = f"step {incident.step}, {incident.duration_ms:.0f} ms {incident.where}".rstrip()
        self._bus.publish(f"incident.{incident.kind}", pid=incident.pid, detail=detail)
        for rule_id in incident.rules:
            if (stream := self._streams.get(rule_id)) is not None:
                stream.put(incident)


def _with_process(incident: Incident, agent: Agent) -> Incident:
    process = agent.process
    return replace(
        incident,
        pid=agent.pid,
        rank=process.rank,
        job=process.job,
        job_ids=process.job_ids,
        host=process.host,
        ancestors=tuple(agent.ancestors),
    )


def _is_lasting_hang(incident: Incident, agent: Agent) -> bool:
    """An agent also reports hangs that are long over, when it has reconnected."""
    is_fresh = time.time() - incident.time < MAX_ALARM_DELAY_S and agent.connection.open
    return incident.kind == "hang" and is_fresh


def _same_job(one: Agent, other: Agent) -> bool:
    """Whether `other` is a trainer with a different rank in the same job."""
    a, b = one.process, other.process
    peers = None not in (a.rank, b.rank) and a.rank != b.rank and b.role is Role.TRAINER
    return peers and a.job == b.job


def _sanitize_incident(caught: Caught) -> Incident:
    reported = wire.value(caught.incident, Incident)
    clean = Incident(
        **{name: sanitize(getattr(reported, name)) for name in reported.__struct_fields__}
    )
    clean = replace(clean, capture_id="", culprits=(), finding="", postmortem_id="")
    return replace(
        clean, time=min(clean.time, time.time()), frames=sanitize_frames(reported.frames)
    )
