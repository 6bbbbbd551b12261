"""Records a window of a command's steps while it runs, and again if that one will not do."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress

from msgspec.structs import replace

from profd.agent._shared import reasons
from profd.agent._shared.protocol import DEFAULT_DURATION_S
from profd.daemon._agents.selection import Selection
from profd.daemon._captures import arming
from profd.daemon._captures.lifecycle import Lifecycle
from profd.daemon._captures.run import Run
from profd.daemon._captures.timeouts import window_timeout
from profd.daemon._profiles import steady
from profd.daemon._profiles.members import Member
from profd.daemon._store.store import Store
from profd.model import Capture, Options, ProfdError, State
from profd.model._checks import MAX_SECONDS, needs_window

_MAX_ATTEMPTS = 3
_FIRST_STEP = 3
"""Where a window begins that is armed before the job has taken any step."""
_STARTING_S = 600.0
"""So long a window waits for the first step. Meanwhile the agent wakes 100 times a second."""
_RECENT_MARKS = 256
_JUDGED_MARKS = 2048
_RETRY_S = 1.0


class Window:
    """One task calls all of its methods."""

    def __init__(self, options: Options, lifecycle: Lifecycle, store: Store, caller: str) -> None:
        self.problem = ""
        """Why the last attempt could not begin."""
        self.disturbed_from = 0
        """The step from which the last attempt may have slowed the job, if that was with Kineto."""
        self._options = options
        self._lifecycle = lifecycle
        self._store = store
        self._caller = caller
        self._run: Run | None = None
        self._members: list[Member] = []
        self._attempts = 0
        self._next_attempt = 0.0
        self._deadline: float | None = None
        self._has_length = (options.active_iters, options.duration_s) != (None, None)
        self._is_placed = bool(options.wait or options.start_step or options.until_stopped)
        """Whether the user has said which steps are meant, steady or not."""

    @property
    def is_done(self) -> bool:
        return self._run is not None and self._run.finished.is_set()

    async def tick(self, members: list[Member]) -> None:
        """`members` are those that a window should have now."""
        new = [each for each in members if each not in self._members]
        # They may be more ranks, or the next job. A script that only follows the job is neither.
        if any(each.steps for each in new) or (new and not any(m.steps for m in self._members)):
            await self.discard()
            self._members = members
            self._attempts = self._next_attempt = self.disturbed_from = 0
        members = [each for each in self._members if each.left is None]
        if self._run is not None and not self.is_done:
            self._stop_if_due(self._run)
        elif members and self._attempts < _MAX_ATTEMPTS and time.monotonic() >= self._next_attempt:
            if self._run is not None:
                self._next_attempt = time.monotonic() + _RETRY_S
                if await self.is_good() or members[0].process.stalled:
                    return
            if await self._is_time(members):
                await self._begin(members)

    async def end(self, trainers: list[Member]) -> Capture | None:
        """Returns the capture, if it has these processes."""
        if not set(trainers) <= set(self._members):
            await self.discard()
        if (run := self._run) is None:
            return None
        if not (run.stopped or self.is_done) and any(each.left is None for each in self._members):
            self._lifecycle.stop(run, discard=False)
        await run.finished.wait()
        return run.snapshot()

    async def is_good(self, enough: int = steady.ENOUGH_STEPS) -> bool:
        """Whether it has enough steps, and later ones have not shown them to be a warm-up."""
        if self._run is None or not (capture := self._run.snapshot()).state.has_result:
            return False
        targets = {each.pid: each for each in capture.targets if each.state.has_result}
        member = next(each for each in self._members if each.agent.pid in targets)
        target = targets[member.agent.pid]
        if self._is_placed:
            return True
        if target.steps < enough and not self._has_length:
            return False
        if self._has_length and target.reason_code == reasons.PROCESS_EXITED:
            return False
        held, first = await member.held(_JUDGED_MARKS), target.first_step or 0
        # Its own steps are slowed by recording, so only those before it can show a warm-up.
        return not held or held[0].number >= first or steady.after_warm_up(held)[0].number <= first

    def abandon(self) -> None:
        """Nobody is waiting for it any more."""
        if (run := self._run) is not None and not (run.cancelled or self.is_done):
            self._lifecycle.stop(run, discard=True)

    async def discard(self) -> None:
        self.abandon()
        run, self._run = self._run, None
        if run is not None:
            await run.finished.wait()
            with suppress(ProfdError, OSError):
                await asyncio.to_thread(self._store.remove, run.id)

    async def _is_time(self, members: list[Member]) -> bool:
        """The ring stands in for a window that comes too late. Where it cannot, do not wait."""
        if any(each.process.build_check == "running" for each in members):
            return False
        lacks = any(each.ring is None or each.agent.uses_device for each in members)
        if self._run is None and (lacks or needs_window(self._options)):
            return True
        return members[0].ring is None or steady.has_settled(await members[0].held(_RECENT_MARKS))

    async def _begin(self, members: list[Member]) -> None:
        await self.discard()
        agents = [each.agent for each in members]
        await asyncio.gather(*(agent.refresh() for agent in agents))
        self._attempts, self._deadline = self._attempts + 1, None
        try:
            plan = arming.plan(Selection(agents, []), self._options_for(members))
            plan = replace(plan, may_end_early=not self._has_length)
            capture = await self._lifecycle.trigger(plan, self._caller)
            self._run, self.problem = self._lifecycle.runs.get(capture.id), ""
            if needs_window(self._options) or any(agent.uses_device for agent in agents):
                self.disturbed_from = min(agent.process.step for agent in agents)
        except ProfdError as error:
            self.problem, self._next_attempt = str(error), time.monotonic() + _RETRY_S

    def _options_for(self, members: list[Member]) -> Options:
        options, process = self._options, max((m.process for m in members), key=lambda p: p.step)
        is_slow = (process.step_ms or 0) * steady.ENOUGH_STEPS > 1e3 * DEFAULT_DURATION_S
        if is_slow and not (self._has_length or options.until_stopped):
            options = replace(options, active_iters=steady.ENOUGH_STEPS)
        if process.step:
            return options
        first = options.start_step or max(_FIRST_STEP, 1 + options.wait + (options.warmup or 1))
        # Nobody knows how long it will take to start, so `_stop_if_due` keeps the real time limit.
        timeout_s = min(_STARTING_S + window_timeout(options, [process]), MAX_SECONDS)
        return replace(options, start_step=first, timeout_s=timeout_s)

    def _stop_if_due(self, run: Run) -> None:
        """When the steps are over, what the job does next must not be slowed by recording."""
        if run.stopped or run.snapshot().state is not State.RECORDING:
            return
        processes = [each.process for each in self._members]
        now = time.monotonic()
        self._deadline = self._deadline or now + window_timeout(self._options, processes)
        targets = [slot.target for slot in run.slots.values()]
        is_over = all(each.reason_code == reasons.STALLED and each.steps for each in targets)
        if now > self._deadline or (is_over and not (self._has_length or self._is_placed)):
            self._lifecycle.stop(run, discard=False)
