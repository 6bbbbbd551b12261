"""The active rules for slow steps and hangs, and which processes each applies to.

Detached rules are saved beside the control socket, so that they survive a restart of the daemon.
They cannot go in the store: hosts may share that, and a pid has a meaning on one host only.
"""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec
import structlog
from msgspec.structs import replace

from profd import host
from profd.config import Settings
from profd.daemon._agents import exits
from profd.daemon._agents.registry import Agent
from profd.daemon._bus import Bus
from profd.daemon._store import files
from profd.daemon._tasks import Tasks, uninterrupted
from profd.model import Busy, Invalid, NotFound, ProfdError, Role, Rule, check_rule, jobs
from profd.v1 import watch_pb2

MAX_RULES = 128

log = structlog.get_logger()


class _Entry(msgspec.Struct):
    rule: Rule
    started: dict[int, float]
    """The start time of each of the rule's running pids, to tell it from a later process."""


class _RulesFile(msgspec.Struct):
    format: int
    rules: list[msgspec.Raw]
    """Each is an `_Entry`. They are decoded one by one, so that a damaged one fails alone."""


class Rules:
    def __init__(self, settings: Settings, bus: Bus) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self._bus = bus
        self._file = settings.control_dir / "rules.json"
        self._entries = {rule.id: _Entry(rule, {}) for rule in settings.rules}
        self._exit_watches: dict[str, list[Callable[[], None]]] = {}
        self._saving = asyncio.Lock()
        self._tasks = Tasks()
        self._load()

    def __contains__(self, rule_id: str) -> bool:
        return rule_id in self._entries

    def all(self) -> list[Rule]:
        return [entry.rule for entry in self._entries.values()]

    def for_agent(self, agent: Agent) -> list[Rule]:
        """The rules that apply to an agent. It gets them before its first step, to miss none."""
        return [] if agent.process.role is Role.WORKER else self.matching(agent)

    def matching(self, agent: Agent) -> list[Rule]:
        """Also for a loader worker, whose death they report."""
        process, lineage = agent.process, (agent.pid, *agent.ancestors)
        return [
            rule
            for entry in self._entries.values()
            if not (rule := entry.rule).pids or not entry.started.keys().isdisjoint(lineage)
            if jobs.matches(process, rule.selector)
        ]

    async def add(self, rule: Rule, origin: str, caller: str) -> Rule:
        """Only a detached rule waits for the disk."""
        if origin == "detached":
            return await uninterrupted(self._add_detached(rule, caller))
        return self._announce(self._new_entry(rule, origin), caller)

    async def _add_detached(self, rule: Rule, caller: str) -> Rule:
        async with self._saving:
            entry = self._new_entry(rule, "detached")
            await asyncio.to_thread(self._save, self._encode(entry))
            return self._announce(entry, caller)

    def _new_entry(self, rule: Rule, origin: str) -> _Entry:
        if len(self._entries) >= MAX_RULES:
            raise Busy(f"There are {MAX_RULES} rules. `profctl watch --list` shows what to remove.")
        started = {pid: t for pid in rule.pids if (t := host.start_time(pid)) is not None}
        if rule.pids and not started:
            raise NotFound(f"Process {rule.pids[0]} has just ended.")
        return _Entry(replace(rule, id=secrets.token_hex(3), origin=origin), started)

    def _announce(self, entry: _Entry, caller: str) -> Rule:
        self._activate(entry)
        self._bus.publish("rule.added", detail=f"{entry.rule.id}, by {caller}")
        self.on_change()
        return entry.rule

    async def remove(self, rule_id: str) -> None:
        if (entry := self._entries.get(rule_id)) is None:
            raise NotFound(
                f"There is no rule {rule_id[:100]!r}. `profctl watch --list` shows them."
            )
        if entry.rule.origin == "config":
            raise Invalid(
                f"Rule {rule_id} is in the configuration. Remove it there, and restart the daemon."
            )
        del self._entries[rule_id]
        for cancel in self._exit_watches.pop(rule_id):
            cancel()
        self._bus.publish("rule.removed", detail=rule_id)
        self.on_change()
        if entry.rule.origin == "detached":
            await uninterrupted(self._save_current())

    async def close(self) -> None:
        for watches in self._exit_watches.values():
            for cancel in watches:
                cancel()
        await self._tasks.close()

    def _load(self) -> None:
        """Blocks, which is harmless before the daemon serves."""
        saved: list[msgspec.Raw] = []
        try:
            saved = files.decode(files.read(self._file), _RulesFile).rules
        except FileNotFoundError:
            pass
        except (OSError, files.Damaged) as error:
            log.error("rules.unreadable", file=str(self._file), error=str(error))
        for number, raw in enumerate(saved, 1):
            try:
                entry = files.decode(raw, _Entry)
                files.check_ranges(entry.rule, watch_pb2.Rule)
                check_rule(entry.rule)
            except (files.Damaged, Invalid) as error:
                log.error("rules.unreadable", file=str(self._file), rule=number, error=str(error))
                continue
            started = ((p, t) for p, t in entry.started.items() if p in entry.rule.pids)
            entry.started = {p: t for p, t in started if host.is_alive(p, t)}
            if entry.started or not entry.rule.pids:
                self._activate(entry)

    def _activate(self, entry: _Entry) -> None:
        self._entries[entry.rule.id] = entry
        watches = [exits.on_exit(pid, partial(self._on_exit, entry, pid)) for pid in entry.started]
        self._exit_watches[entry.rule.id] = watches

    def _on_exit(self, entry: _Entry, pid: int) -> None:
        del entry.started[pid]
        if not entry.started:
            self._tasks.spawn(self._remove_ended(entry.rule.id))

    async def _remove_ended(self, rule_id: str) -> None:
        with suppress(ProfdError):  # if saving fails, the next daemon drops the rule
            await self.remove(rule_id)

    async def _save_current(self) -> None:
        async with self._saving:
            await asyncio.to_thread(self._save, self._encode())

    def _encode(self, *added: _Entry) -> bytes:
        detached = (e for e in (*self._entries.values(), *added) if e.rule.origin == "detached")
        rules = [msgspec.Raw(msgspec.json.encode(entry)) for entry in detached]
        return msgspec.json.encode(_RulesFile(1, rules))

    def _save(self, content: bytes) -> None:
        try:
            files.write_atomically(self._file, [content])
        except OSError as error:
            raise ProfdError(f"Cannot write {self._file}: {error.strerror}.") from None
