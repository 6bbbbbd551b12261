"""What the daemon knows of a job, and adds to the facts of its captures."""

from __future__ import annotations

import asyncio
import time
from pathlib import Path

import msgspec

from profd.daemon._agents import goodput
from profd.daemon._agents.registry import Agent
from profd.daemon._captures.past import write_unnamed
from profd.daemon._captures.run import Run, Slot
from profd.model import ProcessGoodput

_RECENT_S = 86400.0
_PATIENCE_S = 0.2
"""After this a capture takes what the account had before, as for a job that is stuck."""


def ask_for_goodput(run: Run) -> None:
    for slot in run.slots.values() if run.options.scopes != ("user",) else ():
        if slot.agent is not None and (slot.agent.process.recorder or slot.agent.process.step):
            slot.goodput = asyncio.create_task(_goodput(slot.agent))


async def artifact(slot: Slot, folder: Path) -> int | None:
    """The descriptor of a `facts` artifact, if there is anything to say."""
    facts: dict[str, object] = {}
    if slot.goodput is not None and (found := await slot.goodput) is not None:
        facts["goodput"] = {"wall_s": found.wall_s, "activities": found.activities}
    if slot.agent is not None and slot.agent.health:
        facts["health"] = slot.agent.health
    if (change := slot.agent and slot.agent.change) and time.time() - change.until < _RECENT_S:
        facts["change"] = change
    if not facts:
        return None
    facts["versions"] = slot.agent.process._versions if slot.agent else ""
    line = msgspec.json.encode({"t": "facts", "facts": facts}) + b"\n"
    return await asyncio.to_thread(write_unnamed, [line], folder)


async def _goodput(agent: Agent) -> ProcessGoodput | None:
    if not agent.process.stale:
        await asyncio.wait([goodput.refresh(agent)], timeout=_PATIENCE_S)
    return agent.goodput
