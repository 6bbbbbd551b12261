"""Checks a process against the rules with --memory, and explains it while it is still alive."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from profd.daemon._agents.registry import Agent
from profd.daemon._memory.asking import ask, explain
from profd.daemon._memory.workers import Workers
from profd.model import Incident, Rule
from profd.model._memory_report import MemoryReport
from profd.model._text import size

MEMORY = "memory"
_INTERVAL_S = 1.0
_WATCHED_S = 1.5
_REARMED_BELOW = 0.9


async def probe(
    agent: Agent, rules: list[Rule], workers: Workers, report: Callable[[Incident], None]
) -> None:
    """A rule reports once, and again only after the memory has fallen well below its level."""
    fired: set[str] = set()
    while agent.connection.open:
        if (answer := await ask(agent)) is not None:
            levels = {rule.id: _level(rule, answer) for rule in rules}
            fired = {each for each in fired if levels[each][0] >= _REARMED_BELOW}
            if due := [each for each in levels if levels[each][0] >= 1 and each not in fired]:
                fired.update(due)
                report(await _incident(agent, workers, due, levels[due[0]][1], answer))
        await asyncio.sleep(_INTERVAL_S)


def _level(rule: Rule, report: MemoryReport) -> tuple[float, str]:
    """The share of the rule's threshold that is in use, and the words for that."""
    used = report.used_bytes
    host = (used, 0 if report.room_bytes is None else used + report.room_bytes, "It has")
    device = (sum(report.curve.device_bytes[-1:]), report.device_capacity_bytes, "Its device has")
    found = [(0.0, "")]
    for amount, limit, subject in (host, device):
        if rule.memory_bytes:
            found.append((amount / rule.memory_bytes, f"{subject} reached {size(amount)}."))
        if rule.memory_share and limit:
            text = f"{subject} reached {size(amount)}, {amount / limit:.0%} of its limit."
            found.append((amount / limit / rule.memory_share, text))
    return max(found)


async def _incident(
    agent: Agent, workers: Workers, rules: list[str], level: str, report: MemoryReport
) -> Incident:
    began, found = time.time(), await explain(agent, workers, _WATCHED_S)
    leaks = (leak for each in found for leak in each.leaks)
    first = max(leaks, key=lambda leak: leak.bytes_per_s, default=None)
    return Incident(
        time=began,
        kind=MEMORY,
        step=sum(report.curve.step[-1:]),
        rules=tuple(rules),
        where=first.where if first else "",
        finding=f"{level} {found[0].finding}".rstrip(),
        note=" ".join(found[0].notes if first is None else (first.advice,)),
    )
