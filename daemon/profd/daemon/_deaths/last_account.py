"""Completes the account of a process that has ended, cleanly or not, from what it has left."""

from __future__ import annotations

import asyncio

from profd.agent._recorders.ring.memory import SharedMemory
from profd.daemon._agents import goodput
from profd.daemon._captures.held_steps import HeldSteps
from profd.daemon._deaths.evidence import Observed, read_note, read_run_log

_MARKS = 4096


async def complete(observed: Observed, ended: float) -> None:
    """Leaves the result with its agent. `ended` is in Unix time."""
    agent, ring = observed.agent, observed.ring
    if not (agent.process.step or (ring is not None and ring.last_step())):
        return
    if note := await asyncio.to_thread(read_note, observed.note_file):
        agent.peak_bytes = max(agent.peak_bytes, note.peak_bytes)
        agent.device_peak_bytes = max(agent.device_peak_bytes, note.device_peak_bytes)
    pages = await asyncio.to_thread(read_run_log, observed.note_file)
    is_whole = bool(pages) and not pages[-1].has_more
    starts = [] if is_whole or ring is None else await asyncio.to_thread(_starts, ring, ended)
    await goodput.close(agent, pages, starts, ended)


def _starts(ring: SharedMemory, ended: float) -> list[tuple[int, float]]:
    held = HeldSteps(ring, _MARKS, ended)
    steps = [*held.ended, *filter(None, [held.running])]
    return [(step.number, (step.start + held.clock_offset) / 1e9) for step in steps]
