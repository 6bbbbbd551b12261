"""Makes a change an incident, once for a whole job, with the cause that the findings give it."""

from __future__ import annotations

import asyncio
from collections import deque
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from profd._diagnosis.frames import same_function
from profd._diagnosis.history.changes import in_force
from profd._diagnosis.history.jobs import may_be_a_wait
from profd._diagnosis.history.wording import NEW
from profd.daemon._agents.registry import Agent
from profd.daemon._captures.lifecycle import Lifecycle
from profd.daemon._store.store import Store
from profd.daemon._watch.watching import CHANGE, RECOVERY, IncidentRouter
from profd.model import Incident, Options, PaceChange, ProfdError, Run, jobs
from profd.model._records import INCIDENT_CALLER
from profd.model.summary import Summary

_SAME_S = 60.0
_REPEATS, _REPEATS_S = 3, 3600.0
"""A job that goes back and forth between two paces gets only so many incidents in this time."""
_CAPTURE_S, _FEWEST_STEPS, _MOST_STEPS = 5.0, 3, 200
_SUMMARY_TIMEOUT_S = 30.0


class Announcer:
    def __init__(self, lifecycle: Lifecycle, store: Store, router: IncidentRouter) -> None:
        self._lifecycle, self._store, self._router = lifecycle, store, router
        self._announced: deque[tuple[object, float]] = deque(maxlen=1000)

    def admits(self, run: Run, change: PaceChange) -> bool:
        """Whether the change is news. If so, it counts as announced from now on."""
        has_ranks = bool(run.job) and (run.world_size or 0) > 1
        what = run.job if has_ranks else run.id, change.where, change.is_slower
        ages = [abs(change.at - at) for key, at in self._announced if key == what]
        is_repeat = has_ranks and min(ages, default=_SAME_S) < _SAME_S
        if is_repeat or sum(age < _REPEATS_S for age in ages) >= _REPEATS:
            return False
        self._announced.append((what, change.at))
        return True

    async def announce(
        self, agent: Agent, run: Run, change: PaceChange, is_behind: bool
    ) -> PaceChange | None:
        """Returns the change with its finding, if it has got one."""
        explained = None
        if in_force(run.changes) == change and agent.ring is not None:
            with suppress(ProfdError, msgspec.DecodeError, asyncio.TimeoutError):
                explained = await self._explain(agent, change)
        change = explained or change
        incident = Incident(
            time=change.at,
            kind=CHANGE if change.is_slower else RECOVERY,
            step=change.step,
            duration_ms=change.after_ms,
            normal_ms=change.before_ms,
            where=change.where,
            finding="The other ranks wait for it. " * is_behind + change.finding,
            culprits=(run.rank or 0,) * is_behind,
            capture_id=change.capture_id,
        )
        await self._router.report(agent, incident)
        return explained

    async def _explain(self, agent: Agent, change: PaceChange) -> PaceChange:
        """Past steps are only read from the flight recorder, so the job is not touched."""
        steps = min(max(int(1e3 * _CAPTURE_S / change.after_ms), _FEWEST_STEPS), _MOST_STEPS)
        plan = jobs.Plan(
            options=Options(last_steps=steps), targets=(jobs.target_of(agent.process),)
        )
        capture = await self._lifecycle.trigger(plan, INCIDENT_CALLER)
        if (run := self._lifecycle.runs.get(capture.id)) is not None:
            await asyncio.wait_for(run.finished.wait(), _SUMMARY_TIMEOUT_S)
        if (text := await asyncio.to_thread(self._store.summary, capture.id)) is None:
            return change
        change = replace(change, capture_id=capture.id)
        if may_be_a_wait(change):  # its own findings cannot say for whom
            return change
        for finding in msgspec.json.decode(text, type=Summary).findings:
            if same_function(finding.where or "", change.where):
                headline = finding.headline.removeprefix(NEW)
                return replace(change, cause=finding.cause, finding=headline, advice=finding.advice)
        return change
