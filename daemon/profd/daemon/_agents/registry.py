"""Accepts agents' connections, and keeps the latest status of each connected agent."""

from __future__ import annotations

import asyncio
import os
import socket
import struct
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Protocol

from msgspec.structs import replace

from profd import host
from profd._diagnosis.goodput.account import Account
from profd._diagnosis.history.rollup import Rollup
from profd.agent._recorders.ring.memory import SharedMemory
from profd.agent._shared.protocol import MEMORY, PROTOCOL, RECONNECT_S
from profd.daemon._agents import exits, schedulers
from profd.daemon._agents.connection import Connection, ProtocolViolation
from profd.daemon._agents.rings import open_ring
from profd.daemon._agents.sanitizing import sanitize, sanitize_gauges
from profd.daemon._bus import Bus
from profd.daemon._resources.following import Resources
from profd.model import Gauge, PaceChange, Process, ProcessGoodput, Role, wire
from profd.model._command import program
from profd.v1 import capture_pb2
from profd.v1.agent_pb2 import AgentMessage

MAX_CONNECTIONS = 8192
MAX_CONNECTIONS_PER_PROCESS = 4
HELLO_TIMEOUT_S = 30.0
STATUS_TIMEOUT_S = 0.5
RECONNECT_WINDOW_S = 2 * RECONNECT_S + 0.05
"""This long after a daemon starts, every running agent has tried twice to connect to it."""
TOO_OLD = "its agent is too old for this daemon. Restart the job, or use --sample"
_MAX_KNOWN_CAPTURES = 16
_HOSTNAME = socket.gethostname()


class Agent:
    """A connected agent. Its pid comes from the kernel, never from what the agent reports."""

    connection: Connection

    def __init__(self, pid: int, start_time: float) -> None:
        self.pid = pid
        self.start_time = start_time
        """From `host.start_time`. It tells this process from a later one with the same pid."""
        self.ancestors = host.ancestors(pid)
        self.parent_started = (self.ancestors and host.start_time(self.ancestors[0])) or 0.0
        started = time.time() - host.age(start_time)
        job_ids = schedulers.job_ids(pid, self.ancestors)
        self.process = Process(pid=pid, job_ids=job_ids, started=started)
        self.known_captures: set[str] = set()
        """The ids of the captures that the agent was running, or holding, when it connected."""
        self.profile_id = ""
        """Names the command that it runs under, if `profctl profile` started that."""
        self.ring: SharedMemory | None = None
        """The flight recorder's memory, from when the agent hands it over until it leaves."""
        self.account: Account | None = None
        """Of its wall time. Only the task `catching_up` touches it."""
        self.log_began = started
        """The Unix time at which that account begins. It is exact once a page has come."""
        self.rollup = Rollup()
        self.log_gauges: tuple[Gauge, ...] = ()
        self.on_caught_up: Callable[[Agent], None] = lambda agent: None
        self.change: PaceChange | None = None
        """Its latest slowdown, unless that has been undone."""
        self.catching_up: asyncio.Task[str] | None = None
        self.goodput: ProcessGoodput | None = None
        """As of the last time that the account was brought up to date, or of its end."""
        self.peak_bytes = self.device_peak_bytes = 0
        """The most memory that it is known to have had. They are read only with a `profile_id`."""
        self.activity_seconds: dict[str, float] = {}
        """By kind of activity, the highest figure that the metrics have shown."""
        self.ended: float | None = None
        """The Unix time of its death, once its last steps are wanted."""
        self.uses_device = False
        self.health: dict[str, float] = {}
        """The gauges of its GPU. They are among the process's too."""
        self.resources = Resources(pid)
        self._asked_for_ring = False

    def update(self, status: capture_pb2.Process, asked: float | None = None) -> None:
        """Take a new status. `asked` is the Unix time at which the daemon requested it."""
        reported = wire.value(status, Process)
        fields = {name: sanitize(getattr(reported, name)) for name in reported.__struct_fields__}
        gauges = sanitize_gauges(reported.gauges)
        memory = next((max(int(g.value), 0) for g in gauges if g.name == MEMORY), None)
        now = time.time()
        fields.update(gauges=gauges, memory_bytes=memory, asked=asked or now, answered=now)
        fields.update(pid=self.pid, host=_HOSTNAME, parent=None, job_ids=self.process.job_ids)
        self.process = replace(Process(**fields), started=self.process.started)
        self.set_health(self.health)
        if not self.process.recorder:
            self.ring = None  # if it has stopped, its last steps would pass for the job's
        elif not self._asked_for_ring:
            self._asked_for_ring = True
            self.connection.send(get_ring={})

    async def refresh(self) -> None:
        asked = time.time()
        answer = await self.connection.ask(STATUS_TIMEOUT_S, get_status={})
        if answer is not None and answer.HasField("status"):
            self.update(answer.status, asked)
        else:
            self.process = replace(self.process, stale=True)

    def set_health(self, health: dict[str, float]) -> None:
        self.health = health
        self.process = replace(self.process, gauges=self.with_health(self.process.gauges))

    def with_health(self, gauges: tuple[Gauge, ...]) -> tuple[Gauge, ...]:
        own = (gauge for gauge in gauges if gauge.name not in self.health)
        return (*own, *(Gauge(name=name, value=value) for name, value in self.health.items()))

    async def wait_for_ring(self) -> SharedMemory | None:
        """An agent that has just connected may not have answered the request for it yet."""
        if self.ring is None and self.process.recorder:
            await self.connection.ask(STATUS_TIMEOUT_S, get_status={})  # it answers in order
        return self.ring


class Listener(Protocol):
    """A part of the daemon that the registry tells about agents and their messages."""

    def on_join(self, agent: Agent) -> None: ...

    def on_message(self, agent: Agent, message: AgentMessage, files: list[int]) -> None:
        """Every listener is called. The one that handles this kind of message closes `files`."""

    def on_leave(self, agent: Agent) -> None: ...


class Registry:
    def __init__(self, bus: Bus) -> None:
        self.agents: dict[int, Agent] = {}
        """By pid."""
        self.too_old: dict[int, Agent] = {}
        """By pid. They are listed and sent nothing. If cut off, they would keep reconnecting."""
        self.listening_since = time.monotonic()
        self._bus = bus
        self._connections: dict[int, set[Connection]] = {}
        """By pid, including the connections that have not sent their Hello yet."""
        self._connection_count = 0
        self._listeners: tuple[Listener, ...] = ()
        self._changed = asyncio.Event()
        self._accepting: asyncio.Task[None] | None = None

    def listen(self, server: socket.socket, *listeners: Listener) -> None:
        self.listening_since, self._listeners = time.monotonic(), listeners
        self._accepting = asyncio.create_task(self._accept(server))

    def close(self) -> None:
        if self._accepting is not None:
            self._accepting.cancel()
        for connections in list(self._connections.values()):
            for connection in list(connections):
                connection.close()

    async def wait_for_reconnects(self) -> None:
        """Wait until the agents that started before this daemon have had time to connect."""
        await asyncio.sleep(self.listening_since + RECONNECT_WINDOW_S - time.monotonic())

    async def wait_for_change(self, timeout: float) -> None:
        """Wait until an agent joins or reports a new role."""
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._changed.wait(), timeout)

    async def refresh(self, agents: Iterable[Agent]) -> None:
        """Ask these agents for their status, and mark those that do not answer as stale."""
        await asyncio.gather(*(agent.refresh() for agent in agents))

    async def processes(self) -> list[Process]:
        await self.wait_for_reconnects()
        await self.refresh(list(self.agents.values()))
        agents = self.too_old | self.agents
        return [replace(a.process, parent=self.trainer_of(a)) for _, a in sorted(agents.items())]

    def descendants_of(self, pid: int) -> list[Agent]:
        return [agent for agent in self.agents.values() if pid in agent.ancestors]

    def trainer_of(self, agent: Agent) -> int | None:
        """The pid that a loader worker loads for. With a fork server, that is not its parent."""
        if agent.process.role is not Role.WORKER:
            return None
        ancestors = (self.agents[pid] for pid in agent.ancestors if pid in self.agents)
        return next((a.pid for a in ancestors if not _is_fork_server(a.process)), None)

    def resources(self) -> list[Resources]:
        """Every process's. A trainer's get to know its workers', for its post-mortem."""
        for agent in self.agents.values():
            if (trainer := self.trainer_of(agent)) is not None:
                self.agents[trainer].resources.add_worker(agent.resources)
        return [agent.resources for agent in self.agents.values()]

    async def _accept(self, server: socket.socket) -> None:
        with server:
            while True:
                try:
                    sock, _ = await asyncio.get_running_loop().sock_accept(server)
                except OSError:  # out of descriptors; the agent will try again
                    await asyncio.sleep(0.1)
                    continue
                self._add_connection(sock)
                await asyncio.sleep(0)

    def _add_connection(self, sock: socket.socket) -> None:
        pid = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        start_time = host.start_time(pid)
        too_many = len(self._connections.get(pid, ())) >= MAX_CONNECTIONS_PER_PROCESS
        if start_time is None or too_many or self._connection_count >= MAX_CONNECTIONS:
            sock.close()
            return
        agent = Agent(pid, start_time)

        def on_message(message: AgentMessage, files: list[int]) -> None:
            if self.agents.get(pid) is agent:
                if message.HasField("status"):
                    self._update_status(agent, message.status)
                if message.HasField("ring"):
                    agent.ring = open_ring(files.pop())
                for listener in self._listeners:
                    listener.on_message(agent, message, files)
                return
            for file in files:
                os.close(file)
            if self.too_old.get(pid) is agent:
                return
            if message.hello.protocol != PROTOCOL:
                raise ProtocolViolation(
                    f"pid {pid} does not speak version {PROTOCOL} of the protocol"
                )
            hello_timer.cancel()
            status = message.hello.process
            if not (status.recorder or status.recorder_reason):  # every agent since 0.2.0 has one
                agent.update(status)
                agent.process = replace(agent.process, refusal=TOO_OLD, recorder_reason=TOO_OLD)
                self.too_old[pid] = agent
                self._notify_change()
                return
            self._join(agent, message)
            for listener in self._listeners:
                listener.on_join(agent)

        def on_close() -> None:
            hello_timer.cancel()
            cancel_exit_watch()
            self._connection_count -= 1
            self._connections[pid].discard(agent.connection)
            if not self._connections[pid]:
                del self._connections[pid]
            if self.too_old.get(pid) is agent:
                del self.too_old[pid]
            if self.agents.get(pid) is agent:
                del self.agents[pid]
                self._bus.publish("agent.left", pid=pid)
                for listener in self._listeners:
                    listener.on_leave(agent)
            agent.ring = None

        agent.connection = Connection(sock, on_message, on_close)
        self._connections.setdefault(pid, set()).add(agent.connection)
        self._connection_count += 1
        hello_timer = asyncio.get_running_loop().call_later(HELLO_TIMEOUT_S, agent.connection.close)
        # The socket can outlive the process, because a child may have inherited it.
        cancel_exit_watch = exits.on_exit(pid, agent.connection.drain_and_close)

    def _join(self, agent: Agent, message: AgentMessage) -> None:
        if (earlier := self.agents.get(agent.pid)) is not None:
            earlier.connection.drain_and_close()
        agent.update(message.hello.process)
        agent.known_captures = set(message.hello.known[:_MAX_KNOWN_CAPTURES])
        agent.profile_id = message.hello.profile_id
        self.agents[agent.pid] = agent
        self._bus.publish("agent.joined", pid=agent.pid, detail=agent.process.command)
        self._notify_change()

    def _update_status(self, agent: Agent, status: capture_pb2.Process) -> None:
        was_refusing = bool(agent.process.refusal)
        agent.update(status)
        if agent.process.refusal and not was_refusing:
            self._bus.publish("agent.fault", pid=agent.pid, detail=agent.process.refusal)
        self._notify_change()

    def _notify_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _is_fork_server(process: Process) -> bool:
    code = program(process.command).removeprefix("import sys; ")
    return code.startswith("from multiprocessing.forkserver import")
