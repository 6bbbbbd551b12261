"""Detects the hangs that an agent cannot report, because C code holds the GIL or it is stopped.

The daemon asks the agent for its status at intervals, and treats a long silence as a hang.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from msgspec.structs import replace

from profd import host
from profd.agent._shared.stall import hang_threshold_s
from profd.daemon._agents.registry import Agent
from profd.daemon._captures.clock import Clock
from profd.daemon._captures.timeouts import explain_silence
from profd.model import Incident, Rule

_MAX_PROBE_INTERVAL_S = 5.0
_SILENCE_NOTE = (
    "Its agent was silent, as when C code holds the GIL or the process is stopped. "
    "The place is where the job was just afterwards."
)


async def probe(
    agent: Agent, rules: list[Rule], on_hang: Callable[[Incident], object], clock: Clock = time
) -> None:
    """Runs until cancelled. Calls `on_hang` once for each threshold that a silence exceeds."""
    thresholds = sorted({rule.hang_s or 0 for rule in rules})
    while True:
        await asyncio.sleep(min(thresholds[0] / 4, _MAX_PROBE_INTERVAL_S))
        asked = clock.monotonic()
        answer = asyncio.ensure_future(agent.connection.ask(float("inf"), get_status={}))
        try:
            for threshold in thresholds:
                # A normal step may hold the GIL throughout, so its length matters here too.
                limit = hang_threshold_s(threshold, (agent.process.step_ms or 0) / 1e3)
                await asyncio.wait([answer], timeout=asked + limit - clock.monotonic())
                if not answer.done() and host.is_alive(agent.pid, agent.start_time):
                    rule_ids = tuple(rule.id for rule in rules if rule.hang_s == threshold)
                    on_hang(_silent_hang(agent, asked, rule_ids, clock))
            if (message := await answer) is not None and message.HasField("status"):
                agent.update(message.status)
        finally:
            answer.cancel()


def is_same_hang(reported: Incident, probed: Incident) -> bool:
    """Whether an agent, running again, is reporting a hang that `probe` has already found."""
    began = reported.time - reported.duration_ms / 1e3
    overlaps = reported.pid == probed.pid and began <= probed.time <= reported.time
    return reported.kind == "hang" and overlaps and set(probed.rules) <= set(reported.rules)


def with_silence_note(reported: Incident) -> Incident:
    """Warn that the agent could take the incident's stack only after the hang had ended."""
    return replace(reported, note=f"{_SILENCE_NOTE} {reported.note}".rstrip())


def _silent_hang(agent: Agent, since: float, rule_ids: tuple[str, ...], clock: Clock) -> Incident:
    return Incident(
        time=clock.time(),
        step=agent.process.step,
        kind="hang",
        duration_ms=(clock.monotonic() - since) * 1e3,
        normal_ms=agent.process.step_ms,
        rules=rule_ids,
        note=explain_silence(agent.pid),
    )
