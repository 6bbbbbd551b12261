"""The commands that are being followed. Each agent names its own by a key."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from profd.daemon._agents.registry import Agent
from profd.daemon._captures.lifecycle import Lifecycle
from profd.daemon._deaths.deaths import Deaths
from profd.daemon._profiles.command import Answer, Command
from profd.daemon._store.store import Store
from profd.daemon._tasks import Tasks
from profd.model import NotFound, Options, Role
from profd.v1.agent_pb2 import AgentMessage

_DYING_S, _POLL_S = 2.0, 0.02
"""A signal to a whole group may end a wrapper some time before the job under it."""


class Profiles:
    def __init__(self, lifecycle: Lifecycle, deaths: Deaths, store: Store) -> None:
        self._lifecycle = lifecycle
        self._deaths = deaths
        self._store = store
        self._commands: dict[str, tuple[Command, asyncio.Task[None]]] = {}
        """By key, each with the task that follows it."""
        self._tasks = Tasks()

    @contextmanager
    def following(self, options: Options, ranks: Collection[int], caller: str) -> Iterator[Command]:
        command = Command(options, frozenset(ranks), self._lifecycle, self._store, caller)
        following = self._tasks.spawn(command.follow())
        self._commands[command.key] = command, following
        try:
            yield command
        finally:
            del self._commands[command.key]
            following.cancel()
            command.window.abandon()

    async def finish(self, key: str) -> Answer:
        if key not in self._commands:
            raise NotFound("The daemon was restarted while the command ran. Run it again.")
        command, following = self._commands[key]
        command.has_ended = True
        await asyncio.wait([following])
        for _ in range(int(_DYING_S / _POLL_S)):
            await asyncio.sleep(_POLL_S)  # first see the exits that came with this request
            if all(each.left is not None for each in command.members.trainers()):
                break
        if command.endings:
            await asyncio.wait(command.endings)
        return await command.answer()

    async def close(self) -> None:
        for command, _ in self._commands.values():
            command.closed.set()
        await self._tasks.close()

    # The registry calls these three.

    def on_join(self, agent: Agent) -> None:
        if command := self._command_of(agent):
            command.members.add(agent)

    def on_message(self, agent: Agent, message: AgentMessage, files: list[int]) -> None:
        if command := self._command_of(agent):
            command.members.update(agent)

    def on_leave(self, agent: Agent) -> None:
        if command := self._command_of(agent):
            command.members.remove(agent)
            command.endings.add(ending := self._tasks.spawn(self._await_end(command, agent)))
            ending.add_done_callback(command.endings.discard)

    def _command_of(self, agent: Agent) -> Command | None:
        return self._commands[agent.profile_id][0] if agent.profile_id in self._commands else None

    async def _await_end(self, command: Command, agent: Agent) -> None:
        if (outcome := await self._deaths.outcome(agent)) is None:
            return
        is_trainer = agent.process.role is Role.TRAINER or bool(outcome[1].step)
        if is_trainer or not command.trainer_died:
            command.postmortem_id, command.trainer_died = outcome[0], is_trainer
