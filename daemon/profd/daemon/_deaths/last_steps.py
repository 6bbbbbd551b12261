"""Stores a capture of a dead process's last steps, and learns from it which operators were open."""

from __future__ import annotations

from msgspec.structs import replace

from profd.agent._recorders.ring.memory import SharedMemory
from profd.daemon._agents.registry import Agent
from profd.daemon._captures.lifecycle import Lifecycle
from profd.model import Death, Options, ProfdError, jobs
from profd.model._records import POSTMORTEM_CALLER

_STEPS = 5
_MAX_AT_ONCE = 32
"""Each keeps a ring's memory, and reading it back takes CPU from the job's next attempt."""


class LastSteps:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._in_progress = 0

    async def capture(self, death: Death, agent: Agent, ring: SharedMemory) -> Death:
        """Returns the death with its capture and operators, or with a note on why it has none."""
        if self._in_progress >= _MAX_AT_ONCE:
            return _without(death, f"{_MAX_AT_ONCE} other processes had only just died.")
        agent.ended = death.time
        plan = jobs.Plan(
            options=Options(last_steps=_STEPS), targets=(jobs.target_of(agent.process),)
        )
        self._in_progress += 1
        try:
            capture = await self._lifecycle.trigger(plan, POSTMORTEM_CALLER, {agent: ring})
            run = self._lifecycle.runs[capture.id]
            await run.finished.wait()
        except ProfdError as error:
            return _without(death, str(error))
        finally:
            self._in_progress -= 1
        slot = run.slots[agent.pid]
        if not slot.target.state.has_result:
            return _without(death, slot.target.reason)
        return replace(death, capture_id=capture.id, operators=slot.open_operators)


def _without(death: Death, why: str) -> Death:
    return replace(death, notes=(*death.notes, f"It has no capture, nor open operators: {why}"))
