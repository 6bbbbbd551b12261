"""Notices from its shared memory alone that a trainer has come to a halt."""

from __future__ import annotations

import time

from profd.agent._recorders.ring import layout
from profd.daemon._agents.registry import Agent
from profd.model import Role

_STILL_S = 3.0


def uses_nccl(agent: Agent) -> bool:
    return agent.uses_device and (agent.process.world_size or 0) > 1


class Stall:
    def __init__(self) -> None:
        self._progress: object = None
        self._since, self._wait_s = 0.0, _STILL_S

    def is_due(self, agent: Agent) -> bool:
        """True, ever more rarely, while it takes no step and runs no operator.

        Once would not do: a rank whose steps are long is not yet stalled, and so is not read.
        """
        ring, now = agent.ring, time.monotonic()
        if ring is None or not (uses_nccl(agent) or agent.process.role is Role.TRAINER):
            return False
        progress = [ring.last_step(), *map(ring.next_chunk, layout.RINGS)]
        if progress != self._progress:
            self._progress, self._since, self._wait_s = progress, now, _STILL_S
        elif now - self._since >= self._wait_s:
            self._wait_s = 2 * (now - self._since)
            return True
        return False
