"""Notices from its shared memory alone that a rank on a GPU has come to a halt."""

from __future__ import annotations

import time

from profd.agent._recorders.ring import layout
from profd.daemon._agents.registry import Agent

_STILL_S = 3.0


class Stall:
    def __init__(self) -> None:
        self._progress: object = None
        self._due = float("inf")

    def is_due(self, agent: Agent) -> bool:
        """True once for each time that it has taken no step and run no operator for a while."""
        ring, now = agent.ring, time.monotonic()
        if ring is None or not agent.uses_device or (agent.process.world_size or 0) < 2:
            return False
        progress = [ring.last_step(), *map(ring.next_chunk, layout.RINGS)]
        if progress != self._progress:
            self._progress, self._due = progress, now + _STILL_S
        elif now >= self._due:
            self._due = float("inf")
            return True
        return False
