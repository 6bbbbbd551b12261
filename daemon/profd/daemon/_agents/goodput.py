"""Reads each agent's run log, into the account of its wall time and its history's buckets."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from profd._diagnosis.goodput import kinds
from profd._diagnosis.goodput.account import Account, Page
from profd._diagnosis.history.wording import headline
from profd.daemon._agents import queries, run_log
from profd.daemon._agents.registry import Agent, Registry
from profd.daemon._agents.sanitizing import sanitize
from profd.model import Activity, Process, ProcessGoodput, Role
from profd.v1.agent_pb2 import RunLog

_FOLLOW_S = 10.0
"""Sooner than the agent thins its log."""
_MAX_PAGES = 200
_TOO_OLD = (
    "Its agent is older than the daemon. Restart the job to get this version's. "
    "Until then, `profctl steps --pid {pid}` shows its step times and waits for input."
)
_NO_ANSWER = "Its agent is not answering. `profctl stacks --pid {pid}` says why."
_NO_SAMPLES = (
    "Its stacks are not sampled, as {reason}. So these figures come from its steps alone: "
    "evaluation, checkpoints and the like count as other where they make a step far longer than "
    "usual, and otherwise as training. Every wait for a loader counts as input."
)
_NO_STEPS = (
    "It has taken no step, so it may be starting, or may only do inference, which counts as other. "
    "If it trains with no optimizer, call agent.step() in its loop."
)
_NOT_TRAINING = "No optimizer ends its steps, so training stands for whatever those steps do."
_ABRUPT = (
    "It ended without Python's exit, so its last {seconds:.1f} s are judged by their steps alone."
)
_SLOWER = "{} That may count as training here. `profctl history --pid {}` says why."
_NOTABLE_SHARE = 0.05
_EXITING = "(exiting)"


async def follow(registry: Registry) -> None:
    """Runs until cancelled."""
    while True:
        await asyncio.sleep(_FOLLOW_S)
        for agent in list(registry.agents.values()):
            if agent.process.role is Role.TRAINER:
                await asyncio.wait([refresh(agent)], timeout=0.05)


def refresh(agent: Agent) -> asyncio.Task[str]:
    """Bring `agent.goodput` up to date. The task gives the reason if it could not."""
    if agent.catching_up is None or agent.catching_up.done():
        agent.catching_up = asyncio.create_task(_catch_up(agent))
    return agent.catching_up


async def ask(agent: Agent, timeout: float = 2 * queries.ANSWER_TIMEOUT_S) -> ProcessGoodput:
    task = refresh(agent)
    patience = min(timeout, queries.STALE_TIMEOUT_S) if agent.process.stale else timeout
    await asyncio.wait([task], timeout=patience)
    problem = task.result() if task.done() else _NO_ANSWER
    if problem == _NO_ANSWER and task.done():
        agent.process = replace(agent.process, stale=True)
    if problem or agent.goodput is None:
        return ProcessGoodput(process=agent.process, note=problem.format(pid=agent.pid))
    change = agent.change and _SLOWER.format(headline(agent.change), agent.pid)
    note = f"{agent.goodput.note} {change or ''}".strip()
    return replace(agent.goodput, process=agent.process, note=note)


async def totals(agent: Agent, timeout: float) -> dict[str, float]:
    """The seconds of each kind, which never fall. Empty if the agent does not answer.

    The account may revise its last few seconds, and Prometheus would take any fall for a restart.
    """
    activities = () if agent.process.stale else (await ask(agent, timeout)).activities
    if not activities:
        return {}
    now = {kind: sum(a.seconds for a in activities if a.kind == kind) for kind in kinds.KINDS}
    agent.activity_seconds = {k: max(s, agent.activity_seconds.get(k, 0)) for k, s in now.items()}
    return agent.activity_seconds


async def close(
    agent: Agent, pages: Sequence[RunLog], starts: Sequence[tuple[int, float]], ended: float
) -> None:
    """Bring the account of a process that has ended up to that Unix time.

    `pages` are those that it left. Without them, `starts` has to do: the number of each of its
    last steps, and the Unix time at which that began.
    """
    if agent.catching_up is not None:
        await asyncio.wait([agent.catching_up])
    agent.catching_up = asyncio.create_task(_close(agent, pages, starts, ended))
    await agent.catching_up


async def _close(
    agent: Agent, pages: Sequence[RunLog], starts: Sequence[tuple[int, float]], ended: float
) -> str:
    account = agent.account = agent.account or Account(agent.process.attached)
    began, source = (pages and pages[-1].began) or agent.log_began, agent.process.step_source
    length = min(max(ended - began, 0), ended - agent.process.started)
    note = agent.goodput.note if agent.goodput else ""
    for page in pages:
        await asyncio.to_thread(_add, agent, account, run_log.page(page, account.until), began)
        note = _caveats(agent.process, page.is_sampled)
    rest = max(length - account.until / 1e9, 0)
    if pages and not pages[-1].has_more:
        last = [Activity(kind=kinds.OTHER, seconds=rest, where=_EXITING, stretches=1)]
    else:
        steps = [(number, int((start - began) * 1e9)) for number, start in starts]
        unsampled = account.unsampled(steps, int(length * 1e9))
        await asyncio.to_thread(_add, agent, account, unsampled, began)
        if rest > _NOTABLE_SHARE * length:
            note = f"{note} {_ABRUPT.format(seconds=rest)}".lstrip()
        last, rest = [], 0
    found = await asyncio.to_thread(account.activities, source)
    found = [replace(each, last_end_s=each.last_end_s + rest) for each in found] + last
    agent.goodput = ProcessGoodput(
        process=agent.process,
        wall_s=account.until / 1e9 + rest,
        activities=tuple(sorted(found, key=lambda each: -each.seconds)),
        note=note,
    )
    return ""


async def _catch_up(agent: Agent) -> str:
    account = agent.account = agent.account or Account(agent.process.attached)
    for _ in range(_MAX_PAGES):
        request = {"since": account.until}
        answer = await agent.connection.ask(queries.ANSWER_TIMEOUT_S, get_run_log=request)
        if answer is None or not answer.HasField("run_log"):
            return _NO_ANSWER if answer is None else _TOO_OLD
        agent.log_began = answer.run_log.began or agent.log_began
        found = await asyncio.to_thread(_enter, agent, account, answer.run_log)
        if not answer.run_log.has_more:
            agent.goodput = ProcessGoodput(
                process=agent.process,
                wall_s=account.until / 1e9,
                activities=found,
                note=_caveats(agent.process, answer.run_log.is_sampled),
            )
            agent.on_caught_up(agent)
            return ""
    return _NO_ANSWER


def _enter(agent: Agent, account: Account, page: RunLog) -> tuple[Activity, ...]:
    _add(agent, account, run_log.page(page, account.until), agent.log_began)
    return () if page.has_more else tuple(account.activities(agent.process.step_source))


def _add(agent: Agent, account: Account, page: Page, began: float) -> None:
    account.add(page)
    agent.rollup.add(page, sanitize(began), (agent.process.world_size or 0) > 1)
    agent.log_gauges = page.gauges or agent.log_gauges


def _caveats(process: Process, is_sampled: bool) -> str:
    notes = [] if is_sampled else [_NO_SAMPLES.format(reason=process.recorder_reason)]
    if not process.step:
        notes.append(_NO_STEPS)
    elif process.step_source not in ("optimizer", "backward"):
        notes.append(_NOT_TRAINING)
    return " ".join(notes)
