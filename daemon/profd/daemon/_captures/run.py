"""A capture in progress: the state of each target, and of the capture as a whole."""

from __future__ import annotations

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from profd.agent._recorders.ring.memory import SharedMemory
from profd.daemon._agents.registry import Agent
from profd.daemon._bus import Bus
from profd.daemon._captures.clock import Clock
from profd.model import Capture, ProcessGoodput, State, Target, Unreachable, wire

_SNAPSHOT_INTERVAL_S = 0.02


class Reason(NamedTuple):
    """Why a target is not complete. The two parts are always set together."""

    code: str
    """From `profd.agent._shared.reasons`. Decisions depend on this alone."""
    text: str
    """For the user: what happened, and what to try."""


NO_REASON = Reason("", "")


class OpenWindow(NamedTuple):
    """Where a window lies in its job's ring, in case the job dies before it delivers."""

    agent: Agent
    ring: SharedMemory
    first_chunks: list[int]
    seen: float
    """The Unix time at which the daemon heard that it had begun."""


class Slot:
    """One target of a capture, with its agent and the open files that wait to be stored."""

    def __init__(self, target: Target, agent: Agent | None, now: float) -> None:
        self.target = target
        self.agent = agent
        self.last_heard = now
        """When the agent last reported progress or reconnected, on the monotonic clock."""
        self.delivery: asyncio.Future[list[tuple[str, int]]] = asyncio.Future()
        """The kind and descriptor of each artifact. Empty if the target ended with no trace."""
        self.worker_files: dict[int, int] = {}
        """The descriptor of each loader worker's span file, by the worker's pid."""
        self.drained: asyncio.Task[int | None] | None = None
        """Gives the descriptor of what was copied from the ring while the window was open."""
        self.window: OpenWindow | None = None
        self.goodput: asyncio.Task[ProcessGoodput | None] | None = None
        """The job's, as the capture began."""
        self.open_operators: tuple[str, ...] = ()
        """Those that had not ended with the trace, once that has been read back."""
        self.stored = bool(target.artifacts)
        if target.state.final or self.stored:
            self.delivery.set_result([])

    @property
    def pending(self) -> bool:
        """Whether the daemon is still waiting for this target's trace."""
        return not self.delivery.done()

    @property
    def reason(self) -> Reason:
        return Reason(self.target.reason_code, self.target.reason)

    def close_worker_files(self) -> None:
        while self.worker_files:
            os.close(self.worker_files.popitem()[1])


def is_same_process(target: Target, agent: Agent) -> bool:
    """Compares start times too, because a later process may have been given the target's pid."""
    return (target.pid, target.process_started) == (agent.pid, agent.start_time)


class Run:
    """The daemon's record of one capture, from its trigger until its result is on disk."""

    def __init__(self, capture: Capture, agents: dict[int, Agent], bus: Bus, clock: Clock) -> None:
        self.id = capture.id
        self.options = capture.options
        self.deadline = capture.created + (capture.options.timeout_s or 0)
        """In Unix time, so that it means the same after the daemon restarts."""
        self.slots = {
            target.pid or -index: Slot(target, agents.get(target.pid), clock.monotonic())
            for index, target in enumerate(capture.targets, 1)
        }
        """By pid. A rank that has no process gets a negative key."""
        self.spans_hosts = False
        """Whether other hosts have targets of the same capture."""
        self.may_end_early = False
        """As in its plan."""
        self.stopped = False
        self.cancelled = False
        self.finished = asyncio.Event()
        """Set once the capture's final state has been published."""
        self._capture = capture
        self._wire_options = wire.fields(capture.options)
        self._bus = bus
        self._state_counts = Counter(target.state for target in capture.targets)
        self._state: State | None = None
        self._changed = asyncio.Event()
        self._handed_off = False

    def arm_message(self, start_step: int | None = None) -> dict[str, Any]:
        options = self._wire_options | ({} if start_step is None else {"start_step": start_step})
        return {"capture_id": self.id, "options": options, "timeout_s": self.options.timeout_s}

    def snapshot(self) -> Capture:
        targets = tuple(slot.target for slot in self.slots.values())
        return replace(self._capture, state=self._state or State.WAITING, targets=targets)

    def final_snapshot(self) -> Capture:
        """The capture with its final state. Call this once every target has a final state."""
        state = State.CANCELLED if self.cancelled else State.of_all(+self._state_counts)
        return replace(self.snapshot(), state=state)

    def update(self, slot: Slot, reason: Reason | None = None, **changes: Any) -> None:
        """Change fields of a target, and tell watchers. Without `reason`, it keeps its own."""
        code, text = slot.reason if reason is None else reason
        before = slot.target
        slot.target = replace(before, reason_code=code, reason=text, **changes)
        if slot.target != before:
            self._state_counts[before.state] -= 1
            self._state_counts[slot.target.state] += 1
            self.publish_state()

    def fail(self, slot: Slot, reason: Reason) -> None:
        """Stop waiting for a target. In a cancelled capture, it is cancelled and has no reason."""
        if slot.pending:
            state = State.CANCELLED if self.cancelled else State.FAILED
            self.update(slot, NO_REASON if self.cancelled else reason, state=state, steps=0)
            slot.delivery.set_result([])

    def publish_state(self, final: State | None = None) -> None:
        """Wake the watchers, and publish an event if the capture's state has changed.

        A capture has the state of its slowest target. It stays STORING until the caller, having
        written the result to disk, passes `final`.
        """
        unfinished = (state for state in State if self._state_counts[state] and not state.final)
        state = final or next(unfinished, State.STORING)
        if state is not self._state:
            self._state = state
            texts = (slot.target.reason for slot in self.slots.values() if final)
            detail = next(filter(None, texts), "")
            self._bus.publish(f"capture.{state.value}", capture_id=self.id, detail=detail)
        if final:
            self.finished.set()
        self._changed.set()
        self._changed = asyncio.Event()

    def hand_off(self) -> None:
        """End the watchers' streams. The daemon is stopping, and the next one resumes this run."""
        self._handed_off = True
        self._changed.set()

    async def watch(self) -> AsyncIterator[Capture]:
        """Yield the latest snapshot after each change. A slow reader skips some states."""
        while True:
            changed, capture = self._changed, self.snapshot()
            yield capture
            if capture.state.final:
                return
            await changed.wait()
            if self._handed_off:
                raise Unreachable("The daemon is stopping.")
            if not self.finished.is_set():
                await asyncio.sleep(_SNAPSHOT_INTERVAL_S * (1 + len(self.slots) / 100))
