"""Checks everything that a capture depends on, in the order in which it is needed."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Literal

from msgspec import Struct

from profd.agent._recorders.ring import build as ring_build
from profd.client._client import Client
from profd.client._diagnose.rules import outdated_rules_advice
from profd.config import Settings, check_directory, daemon_is_up, load_settings
from profd.model import DaemonInfo, Process, ProfdError, Role, Selector, check_selector, jobs
from profd.model._checks import check_arguments
from profd.model._text import duration, plural, size
from profd.plugins import installed

_LOW_DISK_BYTES = 1 << 30
_FULL_DISK_BYTES = 10 << 20
_OLDEST_TORCH = (2, 6)
_UPGRADE = "A later profd may support them."


class Check(Struct, frozen=True):
    """The outcome of one check. A "problem" prevents a capture, and a "warning" does not."""

    status: Literal["ok", "warning", "problem"]
    check: str
    detail: str


@check_arguments
def doctor(pids: int | Sequence[int] = (), settings: Settings | None = None) -> list[Check]:
    """Check the settings, the local daemon, the store, these jobs and the plugins.

    Starts the daemon if none is running. A failure is returned as a check, and is not raised.
    """
    pids = (pids,) if isinstance(pids, int) else pids
    if pids:
        check_selector(Selector(pids=tuple(pids)))
    return list(_checks(pids, settings))


def _checks(pids: Sequence[int], settings: Settings | None) -> Iterator[Check]:
    check = "settings"
    try:
        settings = settings or load_settings()
        yield from (Check("warning", check, mistake) for mistake in settings.skipped_rules)
        yield from (Check("problem", check, mistake) for _, mistake in settings.mistakes[1:])
        settings.require()  # raises the first mistake: the next daemon would not start
        if not settings.skipped_rules:
            yield Check("ok", check, f"From {settings.file or 'the environment and defaults'}.")
        check = "sockets"
        check_directory(settings)
        was_up, check = daemon_is_up(settings), "daemon"
        with Client(settings) as client:
            info = client.info()
            mode = stat.S_IMODE(settings.directory.stat().st_mode)
            yield Check("ok", "sockets", f"In {settings.directory}, which has mode {mode:o}.")
            yield _check_daemon(info, was_up)
            if advice := outdated_rules_advice(client):
                yield Check("warning", "settings", advice)
            yield _check_disk(info)
            yield from _check_jobs(client, pids)
    except ProfdError as error:
        yield Check("problem", check, str(error))
    if problem := ring_build.problem():
        yield Check("warning", "recorder", f"Jobs get no flight recorder: {problem}.")
    yield from _check_plugins()


def _check_daemon(info: DaemonInfo, was_up: bool) -> Check:
    if info.version != (ours := version("profd")):
        advice = "`profctl daemon stop` lets the next command start this version."
        return Check("warning", "daemon", f"It is {info.version}, and profctl {ours}. {advice}")
    verb = "Running" if was_up else "Was not running, and has been started"
    return Check("ok", "daemon", f"{verb} as pid {info.pid}, version {info.version}.")


def _check_disk(info: DaemonInfo) -> Check:
    if not os.access(info.store, os.W_OK):
        return Check("problem", "disk", f"{info.store} is not writable. Set PROFD_STORE.")
    free = shutil.disk_usage(info.store).free
    detail = (
        f"{info.store} holds {size(info.store_bytes)} of {size(info.store_limit_bytes)}, "
        f"with {size(free)} free on its disk."
    )
    if free >= _LOW_DISK_BYTES:
        return Check("ok", "disk", detail)
    detail += " Make room with `profctl rm`, or set PROFD_STORE."
    return Check("problem" if free < _FULL_DISK_BYTES else "warning", "disk", detail)


def _check_jobs(client: Client, pids: Sequence[int]) -> Iterator[Check]:
    for pid in pids:
        try:
            # `stacks` includes a launcher's missing ranks, which `processes` does not.
            found = [each.process for each in client.stacks(pid)]
            for process in found:
                yield from _check_process(process) if process.pid else ()
            if missing := [p.rank for p in found if not p.pid and p.rank is not None]:
                yield _missing_ranks(pid, missing)
        except ProfdError as error:
            yield Check("problem", "agent", str(error))
    if not pids:
        count = sum(process.role is not Role.WORKER for process in client.processes())
        advice = "--pid N examines one." if count else "Start a job with `profctl run -- ...`."
        yield Check("ok" if count else "warning", "agent", f"{plural(count, 'agent')}. {advice}")


def _missing_ranks(launcher: int, ranks: list[int]) -> Check:
    detail = (
        f"No agent has been heard from for rank {jobs.format_ranks(ranks)}, so a capture would be "
        f"partial. {_see_stacks(launcher)} `trigger --attach` loads an agent where there is none."
    )
    return Check("problem", "agent", detail)


def _see_stacks(pid: int) -> str:
    return f"`profctl stacks --pid {pid}` shows where it is."


def _check_process(process: Process) -> Iterator[Check]:
    who = f"Process {process.pid}"
    if process.stale:
        cause = "It is stopped, or a thread is holding the GIL."
        detail = f"{who} is not answering. {cause} {_see_stacks(process.pid)}"
        yield Check("problem", "agent", detail)
    elif process.refusal:
        yield Check("problem", "agent", f"{who} cannot be captured: {process.refusal}.")
    elif process.busy:
        advice = "Try again when that has finished."
        yield Check("problem", "agent", f"{who} is busy: {process.busy}. {advice}")
    elif process.capture_id:
        advice = f"`profctl stop {process.capture_id}` ends it."
        yield Check("warning", "agent", f"{who} is busy with a capture. {advice}")
    else:
        yield Check("ok", "agent", f"{who} is connected, on Python {process.python_version}.")
    if not process.torch_version:
        return
    numbers = tuple(int(part) for part in process.torch_version.split(".")[:2] if part.isdecimal())
    if numbers < _OLDEST_TORCH:
        yield Check("problem", "torch", f"{process.torch_version} is too old: 2.6 is needed.")
    elif process.build_check == "running":
        return  # it is busy, and has said so
    elif process.build_check:
        detail = f"{process.torch_version}. profd was not tested on it, and uses what it can check."
        yield Check("ok", "torch", detail)
    else:
        yield Check("ok", "torch", f"{process.torch_version}.")
    yield from (Check("warning", "torch", f"{each} {_UPGRADE}") for each in process.switched_off)
    if process.inline_reason:
        yield Check("warning", "finishing", f"A capture pauses the job: {process.inline_reason}.")
    else:
        yield Check("ok", "finishing", "Handed to another thread, with no pause.")
    yield _check_recorder(process)
    if not process.stale:
        yield _check_steps(process)


def _check_recorder(process: Process) -> Check:
    if not process.recorder:
        detail = f"There is no flight recorder, so --last does not work: {process.recorder_reason}."
        return Check("warning", "recorder", detail)
    if process.recorder_reason:
        detail = f"The flight recorder leaves out `agent.scope`s: {process.recorder_reason}."
        return Check("warning", "recorder", detail)
    share = 1 if process.operator_share is None else process.operator_share
    if share >= 1:
        return Check("ok", "recorder", "The flight recorder keeps every operator and scope.")
    detail = (
        f"The flight recorder keeps every scope, and {share:.0%} of the operators, to stay within "
        "2% of the job's time. PROFD_RECORDER=always keeps them all."
    )
    return Check("ok", "recorder", detail)


def _check_steps(process: Process) -> Check:
    if not process.step:
        advice = "A capture will follow its model's calls; `agent.step()` is exact."
        return Check("warning", "steps", f"It has taken none yet. {advice}")
    detail = (
        f"At step {process.step} (source: {process.step_source}), {duration(process.step_ms)} each."
    )
    if process.stalled:
        detail += f" But the last one was {process.since_step_s:.0f} s ago. "
        detail += _see_stacks(process.pid)
        return Check("warning", "steps", detail)
    return Check("ok", "steps", detail)


def _check_plugins() -> Iterator[Check]:
    plugins = installed()
    working = [plugin.name for plugin in plugins if not plugin.problem]
    yield Check("ok", "plugins", f"{', '.join(working)}.")
    for plugin in plugins:
        if plugin.problem:
            yield Check("warning", "plugins", f"{plugin.name} cannot be used: {plugin.problem}")
