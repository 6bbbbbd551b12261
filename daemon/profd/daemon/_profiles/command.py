"""Follows one command, and at its end chooses between its window and what its rings still hold."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Collection, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from profd.agent._shared.protocol import DEFAULT_DURATION_S
from profd.daemon._agents import goodput
from profd.daemon._captures.held_steps import HeldStep
from profd.daemon._captures.lifecycle import Lifecycle
from profd.daemon._profiles import steady
from profd.daemon._profiles.members import Member, Members
from profd.daemon._profiles.window import Window
from profd.daemon._store.store import Store
from profd.model import Capture, Options, ProcessGoodput, ProfdError, jobs
from profd.model._checks import needs_window
from profd.model._records import is_past
from profd.model._text import duration, plural

_QUICK_S, _SLOW_S = 0.03, 0.5
_READ_SHARE, _SOONEST_READ_S, _LATEST_READ_S = 0.02, 0.5, 10.0
"""A process that is killed loses the samples of about this share of its run."""
_BEYOND_DRIFT = 2
_STEPS_WITH_KERNELS = 2
"""So few tell more than many steps from the ring, which has no kernels."""
_NO_AGENT = (
    "No agent reported from under it. Either it ended at once, or it ran no Python of 3.10 or "
    "newer on this host that heeds PYTHONPATH: one without -I, -E or -S, and not in a container."
)
_MAY_BE_WARM_UP = (
    "With no flight recorder, these steps may be of a warm-up. --wait N takes later ones."
)
_NO_TORCH = "It took no step: none of its Python processes imported torch."
_NO_STEPS = (
    "It took no step. A step ends at an optimizer's update. In any other loop, as for inference, "
    "call profd.agent.step()."
)


class Answer(Struct, kw_only=True):
    """A `FinishCommandResponse` message."""

    capture: Capture | None = None
    problem: str = ""
    took_steps: bool = False
    goodput: tuple[ProcessGoodput, ...] = ()
    peak_bytes: int = 0
    device_peak_bytes: int = 0
    postmortem_id: str = ""
    trainer_died: bool = False
    notes: tuple[str, ...] = ()


class Command:
    def __init__(
        self,
        options: Options,
        ranks: Collection[int],
        lifecycle: Lifecycle,
        store: Store,
        caller: str,
    ) -> None:
        self.key = secrets.token_hex(8)
        self.members = Members(ranks)
        self.window = Window(options, lifecycle, store, caller)
        self.endings: set[asyncio.Task[None]] = set()
        """One for each process that has left, until its account and its post-mortem are done."""
        self.postmortem_id, self.trainer_died = "", False
        self.has_ended = False
        self.closed = asyncio.Event()
        self._options = options
        self._lifecycle = lifecycle
        self._caller = caller

    async def follow(self) -> None:
        """Until `has_ended`."""
        began = read_at = time.monotonic()
        while not self.has_ended:
            trainers = self.members.trainers()
            if not is_past(self._options):
                await self.window.tick(self.members.candidates())
            if (now := time.monotonic()) >= read_at and trainers:
                await asyncio.gather(*(each.read() for each in trainers if each.left is None))
                pause = max(_READ_SHARE * (now - began), _SOONEST_READ_S)
                read_at = now + min(pause, _LATEST_READ_S)
            await asyncio.sleep(_SLOW_S if self.window.is_done else _QUICK_S)

    async def answer(self) -> Answer:
        """Once `follow` has returned, and `endings` are done."""
        everyone = self.members.trainers()
        trainers = self.members.chosen(everyone)
        answer = Answer(took_steps=bool(everyone))
        answer.postmortem_id, answer.trainer_died = self.postmortem_id, self.trainer_died
        if not trainers:
            await self.window.discard()
            answer.problem = self._why_no_trainer(everyone)
            return answer
        await asyncio.gather(*(each.read() for each in trainers if each.left is None))
        answer.goodput = tuple(await asyncio.gather(*map(_goodput, trainers)))
        answer.peak_bytes = max(each.agent.peak_bytes for each in trainers)
        answer.device_peak_bytes = max(each.agent.device_peak_bytes for each in trainers)
        notes = list(self._notes(trainers))
        try:
            answer.capture = await self._choose(trainers, notes)
        except ProfdError as error:
            answer.problem = str(error)
        answer.notes = tuple(notes)
        return answer

    async def _choose(self, trainers: list[Member], notes: list[str]) -> Capture:
        window = await self.window.end(trainers)
        problem = self.window.problem or (_reason(window) if window else "")
        if window is not None and not window.state.has_result:
            window = None
        on_device = any(each.agent.uses_device for each in trainers)
        is_good = await self.window.is_good(
            _STEPS_WITH_KERNELS if on_device else steady.ENOUGH_STEPS
        )
        if window and (is_good or needs_window(self._options)):
            if not is_good and not _reason(window):
                notes.append("The job ended too soon for a window of enough steady steps.")
            if trainers[0].ring is None:
                notes.append(_MAY_BE_WARM_UP)
            notes += await _drift(window, trainers[0])
            return window
        try:
            past = await self._take_past(trainers, notes)
        except ProfdError:
            if window is None:
                await self.window.discard()
                raise
            return window
        await self.window.discard()
        if needs_window(self._options):
            notes.append(
                "These steps are from the flight recorder, without the options that need a window. "
                + (problem or "The job had ended before one could begin.")
            )
        return past

    async def _take_past(self, trainers: list[Member], notes: list[str]) -> Capture:
        rings = {each.agent: each.ring for each in trainers if each.ring is not None}
        if not rings:
            raise ProfdError(
                self.window.problem
                or "It ended before a window could be recorded, and had no flight recorder, as "
                f"{trainers[0].process.recorder_reason.rstrip('.')}."
            )
        held = {each: await self._steady_steps(each) for each in trainers}
        if not (held := {member: steps for member, steps in held.items() if steps}):
            raise ProfdError(
                "The flight recorder holds no whole step of it. Ask for earlier ones with --wait 1."
                if trainers[0].steps > 1
                else "It took only one step, which includes its start-up. Let it take a few more."
            )
        # Ranks take the same steps. Processes that have none in common each take their own.
        first = max(steps[0].number for steps in held.values())
        last = min(steps[-1].number for steps in held.values())
        if first <= last:
            held = {m: [s for s in own if first <= s.number <= last] for m, own in held.items()}
        options, steps = self._options, min(held.values(), key=len)
        if not (count := options.last_steps or options.active_iters or 0):
            seconds = options.last_s or options.duration_s
            least = 1 if seconds else steady.ENOUGH_STEPS
            count = len(steady.last_of(steps, seconds or DEFAULT_DURATION_S, least))
        elif count > len(steps):
            notes.append(f"Of the {count:,} steady steps asked for, there are only {len(steps):,}.")
        count = min(count, len(steps))
        for member in held:
            member.agent.ended = member.agent.ended or member.left
        plan = jobs.Plan(
            options=Options(last_steps=count),
            targets=tuple(jobs.target_of(m.process, s[-count].number) for m, s in held.items()),
            alignment="" if len(held) == 1 else "step" if first <= last else "time",
        )
        started = await self._lifecycle.trigger(plan, self._caller, rings)
        run = self._lifecycle.runs[started.id]
        await run.finished.wait()
        if not (capture := run.snapshot()).state.has_result:
            raise ProfdError(_reason(capture))
        return capture

    async def _steady_steps(self, member: Member) -> Sequence[HeldStep]:
        """Starting Kineto may pause a step, which must not be blamed on the job."""
        steps = steady.after_warm_up(await member.held())
        before = [step for step in steps if step.number < self.window.disturbed_from]
        return before if len(before) >= steady.ALIKE_STEPS else steps

    def _notes(self, trainers: list[Member]) -> Iterator[str]:
        if count := self.members.earlier:
            yield (
                f"This is of the last job that the command ran. It leaves out {count:,} earlier "
                f"process{'es' * (count > 1)} that took steps."
            )
        if living := [str(each.agent.pid) for each in trainers if each.left is None]:
            yield f"The command has ended, but its job is still running: pid {', '.join(living)}."

    def _why_no_trainer(self, everyone: list[Member]) -> str:
        if everyone:
            asked = jobs.format_ranks(self.members.ranks)
            return f"No rank {asked} took a step on this host. Leave --ranks out."
        if not self.members.had_agent:
            return _NO_AGENT
        return _NO_STEPS if self.members.had_torch else _NO_TORCH


async def _goodput(member: Member) -> ProcessGoodput:
    found = await goodput.ask(member.agent) if member.left is None else member.agent.goodput
    if found is None:
        return ProcessGoodput(process=member.process, note="Its agent left no account.")
    return replace(found, process=replace(member.process, step=member.steps))


async def _drift(window: Capture, member: Member) -> list[str]:
    """A window from early in a long run may say little of its end."""
    before, held = window.targets[0].normal_step_ms, await member.held()
    later = [step for step in held if step.number > (window.targets[0].last_step or 0)]
    if not before or len(later) < 4 * steady.ENOUGH_STEPS:
        return []
    after = steady.pace(later) / 1e6
    if 1 / _BEYOND_DRIFT < after / before < _BEYOND_DRIFT or window.targets[0].recorder != "ring":
        return []
    return [
        f"A step took {duration(before)} before this capture, and {duration(after)} in the last "
        f"{plural(len(later) // 2, 'step')}. With --last 2s, the findings are of the run's end."
    ]


def _reason(capture: Capture) -> str:
    return next((target.reason for target in capture.targets if target.reason), "")
