"""Joins what the kernel, the agent's exit note and the flight recorder say of one death."""

from __future__ import annotations

import fcntl
import json
import os
import signal
import sys
from collections.abc import Collection
from contextlib import suppress

from google.protobuf import json_format
from msgspec.structs import replace

from profd import host
from profd._diagnosis.deaths.order import CRASHES, is_peer_error
from profd._diagnosis.hangs.frames import describe_stack
from profd.agent._process import identity
from profd.agent._recorders.ring.memory import SharedMemory
from profd.agent._shared.exit_file import SLOT_BYTES, SLOTS, SLOTS_AT
from profd.agent._shared.protocol import MAX_LINE, MAX_VALUES, NO_STATUS_YET, STATUS_AT
from profd.daemon._agents.connection import ProtocolViolation, decode
from profd.daemon._agents.registry import Agent
from profd.daemon._agents.rings import GET_SEALS
from profd.daemon._agents.sanitizing import sanitize, sanitize_collectives, sanitize_frames
from profd.daemon._deaths import last_moments, last_place
from profd.daemon._deaths.stall import Stall
from profd.daemon._deaths.vitals import Monitor, Vitals
from profd.model import Death, Frame, Gauge, ProcessStacks, Role, _postmortems, jobs, wire
from profd.model._postmortems import MemoryReading
from profd.model._secrets import mask_json
from profd.v1.agent_pb2 import ExitNote, RunLog

_NO_STATUS = (
    "Its exit status is unknown. Before Linux 6.15, the kernel forgets that as soon as the parent "
    "has read it. Until then, it tells only a daemon that may trace the process."
)
_NO_CGROUP = (
    "Its cgroup is out of the daemon's sight, so its limit is unknown, and the OOM kills that were "
    "counted are the whole host's. Mount the host's /sys/fs/cgroup in the daemon's container."
)
_NO_OPERATORS = (
    "Operators were not being recorded at the end, so only scopes are known to have been open. "
    "PROFD_RECORDER=always records them in every step."
)
_MAX_EXCEPTION = 1200
_SAME_FRAMES = 20
_MAX_READINGS = 200
_MAX_PAGES = 100
_STEPS_AFTER_ABORT = 2
_OF_THE_JOB = ("rank", "world_size", "job", "job_ids", "host", "command", "restart")


class Observed:
    """What the daemon gathers about a process while it lives, and keeps past its connection."""

    def __init__(self, agent: Agent, parent: Observed | None) -> None:
        self.agent = agent
        self.parent = parent
        """Its nearest ancestor that has an agent."""
        self.vitals = Vitals(agent.pid)
        self.stall = Stall()
        self.restart = identity.env_number(
            "TORCHELASTIC_RESTART_COUNT", host.environment(agent.pid)
        )
        self.ring: SharedMemory | None = None
        self.note_file: int | None = None
        self.disconnected: float | None = None
        """In Unix time."""
        self.status: int | None = None
        """As `wait` gives it."""
        self.has_ranks = self.has_exited = False
        self.last_read: ProcessStacks | None = None
        """The latest reading that had its collectives."""
        self.waited = (0, "")
        """The step in which it was last found to be halted, and what it then waited for."""

    @property
    def is_rank(self) -> bool:
        """Whether it is a member of the job, and not a child that only inherited a rank."""
        process = self.agent.process
        if process.role is not Role.PROCESS or self.parent is None:
            return process.role is not Role.WORKER
        above = self.parent.agent.process
        return process.rank is not None and (process.rank != above.rank or jobs.is_launcher(above))

    @property
    def is_launcher(self) -> bool:
        process = self.agent.process
        return process.role is Role.PROCESS and (self.has_ranks or jobs.is_launcher(process))

    def as_death(self, ended: float) -> Death:
        """Who it is, with nothing yet on how it ended."""
        process = owner = self.agent.process
        if process.role is Role.WORKER and self.parent is not None:
            owner = self.parent.agent.process
        has_rank = process.role is Role.WORKER or (self.is_rank and not self.is_launcher)
        return Death(
            pid=process.pid,
            role=_postmortems.LAUNCHER if self.is_launcher else process.role.value,
            rank=owner.rank if has_rank else None,
            world_size=owner.world_size if has_rank else None,
            job=process.job,
            job_ids=process.job_ids,
            host=process.host,
            command=process.command,
            ancestors=tuple(self.agent.ancestors),
            restart=self.restart,
            versions=process._versions,
            started=process.started,
            time=ended,
            ended=ended,
        )

    def keep_note_file(self, file: int | None) -> None:
        if self.note_file is not None:
            os.close(self.note_file)
        self.note_file = file


def examine(observed: Observed, ended: float, monitor: Monitor) -> Death:
    """It blocks: call it in a thread."""
    note, status = read_note(observed.note_file), observed.status
    noted_status = _read(observed.note_file, len(NO_STATUS_YET), STATUS_AT)
    if status is None and noted_status not in (b"", NO_STATUS_YET):
        status = (int.from_bytes(noted_status, sys.byteorder) & 0xFF) << 8
    has_no_note = note is None and observed.note_file is not None
    is_abrupt = status is None and (has_no_note or noted_status == NO_STATUS_YET)
    moment = min(note.time, ended) if note and observed.agent.process.started < note.time else ended
    death = replace(observed.as_death(ended), time=moment)
    if status is not None and os.WIFSIGNALED(status):
        death = replace(death, signal=os.WTERMSIG(status))
    elif status is not None:
        death = replace(death, exit_status=os.WEXITSTATUS(status))
    may_be_killed = death.signal == signal.SIGKILL or is_abrupt or (status is None and not note)
    is_oom = may_be_killed and monitor.was_oom_killed(observed.vitals)
    # The note does not explain a status of another origin, such as a `sys.exit` that was caught.
    is_apt = note is not None and note.status and death.exit_status in (None, note.status)
    cause = _cause(death, note, bool(is_apt), is_oom)
    death = replace(
        death, cause=cause, may_be_clean=cause == _postmortems.UNKNOWN and not is_abrupt
    )
    if death.cause == _postmortems.CLEAN:
        death = replace(death, step=note.step if note else None)
        return last_place.with_last_call(death, _read(observed.note_file, SLOT_BYTES, SLOTS_AT))
    death = _with_last_moments(death, observed)
    if note is not None:
        death = _with_note(death, note) if is_apt else replace(death, step=note.step)
    readings = [(at, size) for at, size in observed.vitals.memory if at <= moment]
    notes = [_NO_STATUS] if status is None else []
    if may_be_killed and observed.vitals.is_cgroup_hidden:
        notes.append(_NO_CGROUP)
    death = _with_last_place(_with_last_reading(death, observed), observed)
    return replace(
        death,
        where=describe_stack(death.frames),
        memory=tuple(MemoryReading(age_s=round(moment - at, 2), bytes=n) for at, n in readings),
        gauges=observed.agent.with_health(_still_true(death)),
        memory_limit_bytes=observed.vitals.limit,
        resources=observed.agent.resources.at_death(moment),
        notes=(*death.notes, *notes),
        waited=observed.waited[1] if observed.waited[0] == death.step else "",
    )


def unseen_workers(trainer: Death, observed: Observed, pids: Collection[int]) -> list[Death]:
    """Those of these that crashed before their own agents had reached the daemon."""
    alike = {name: getattr(trainer, name) for name in _OF_THE_JOB}
    found = []
    for crash in last_place.crashes(_slots(observed)):
        if crash.is_child and crash.pid in pids and trainer.started < crash.time <= trainer.ended:
            death = Death(
                pid=crash.pid,
                role=_postmortems.WORKER,
                ancestors=(trainer.pid, *trainer.ancestors),
                started=trainer.started,
                time=crash.time,
                ended=crash.time,
                cause=_postmortems.SIGNAL,
                signal=crash.signal,
                **alike,
            )
            death = last_place.with_crash(death, crash)
            found.append(replace(death, where=describe_stack(death.frames)))
    return found


def ending(observed: Observed, now: float) -> Death | None:
    """What the note alone says, of a process that has yet to exit."""
    if (note := read_note(observed.note_file)) is None:
        return None
    failure = _postmortems.EXCEPTION if note.exception else _postmortems.STATUS
    death = replace(
        _with_note(observed.as_death(now), note),
        time=min(max(observed.agent.process.started, note.time), now),
        cause=failure if note.status else _postmortems.CLEAN,
        exit_status=note.status,
    )
    death = last_place.with_last_call(death, _read(observed.note_file, SLOT_BYTES, SLOTS_AT))
    return replace(death, where=describe_stack(death.frames))


def _cause(death: Death, note: ExitNote | None, note_is_apt: bool, is_oom: bool) -> str:
    if is_oom:
        return _postmortems.OUT_OF_MEMORY
    if note is not None and note_is_apt and note.exception:
        return _postmortems.EXCEPTION
    if death.signal is not None:
        return _postmortems.SIGNAL
    if death.exit_status or note_is_apt:
        return _postmortems.STATUS
    return _postmortems.UNKNOWN if death.exit_status is None else _postmortems.CLEAN


def _with_last_moments(death: Death, observed: Observed) -> Death:
    if observed.ring is None:
        reason = observed.agent.process.recorder_reason.partition(". ")[0]  # without its advice
        why = reason or "its agent had handed none over"
        note = (
            f"Its last steps, samples and operators are unknown. It had no flight recorder: {why}."
        )
        return replace(death, notes=(note,))
    fields, has_operators = last_moments.read(observed.ring, death.time)
    is_known = has_operators or death.cause == _postmortems.EXCEPTION
    return replace(death, **fields, notes=() if is_known else (_NO_OPERATORS,))


def _with_note(death: Death, note: ExitNote) -> Death:
    last, first = note.exception[:_MAX_EXCEPTION], note.first_exception[:_MAX_EXCEPTION]
    frames, first_frames = (
        sanitize_frames([wire.value(frame, Frame) for frame in each])
        for each in (note.frames, note.first_frames)
    )
    if first and is_peer_error(last):  # as from a barrier in a `finally`
        text = f"After that it failed in a collective, in {describe_stack(frames)}."
        death = replace(death, notes=(*death.notes, text))
        last, frames, first, first_frames = first, first_frames, "", ()
    curve = zip(
        note.curve.age_s[-_MAX_READINGS:], note.curve.device_bytes[-_MAX_READINGS:], strict=False
    )
    death = replace(
        death,
        device_memory=tuple(MemoryReading(age_s=sanitize(age), bytes=n) for age, n in curve if n),
        step=note.step,
        exception=last,
        first_exception=first,
        first_where=describe_stack(first_frames),
        collectives=sanitize_collectives(note.collectives) if note.collectives.calls else None,
    )
    return replace(death, frames=frames, where_age_s=None) if frames else death


def _still_true(death: Death) -> tuple[Gauge, ...]:
    """The allocator's gauges are up to a second older than the end of its curve."""
    stale = ("device_allocated_bytes", "device_reserved_bytes")
    return tuple(g for g in death.gauges if not (death.device_memory and g.name in stale))


def _with_last_reading(death: Death, observed: Observed) -> Death:
    """A signal leaves no collectives, but a rank that is still where it was read has made no more.

    NCCL's watchdog frees the device before it ends a rank, which may then stumble a little further.
    """
    read = observed.last_read
    if death.collectives or read is None or read.collectives is None or not death.frames:
        return death
    frames = next((thread.frames for thread in read.threads if thread.training), ())
    further = (death.step or 0) - read.process.step
    is_aborted = observed.agent.uses_device and death.signal == signal.SIGABRT
    was_waiting = not all(call.finished for call in read.collectives.calls)
    age_s = max(death.time - read.collectives.time, 0)
    # The wait has gone on since the reading.
    record = replace(read.collectives, time=death.time) if was_waiting else read.collectives
    if not further and frames[-_SAME_FRAMES:] == death.frames[-_SAME_FRAMES:]:
        return replace(death, collectives=record)
    if is_aborted and was_waiting and further <= _STEPS_AFTER_ABORT:
        return replace(death, collectives=record, frames=frames, where_age_s=age_s)
    return death


def _with_last_place(death: Death, observed: Observed) -> Death:
    slots = _slots(observed)
    own = [crash for crash in last_place.crashes(slots) if not crash.is_child]
    if not own and observed.parent is not None and death.signal in CRASHES:
        told = last_place.crashes(_slots(observed.parent))
        own = [crash for crash in told if crash.pid == death.pid and crash.time > death.started]
    if own and not death.exception:
        death = last_place.with_crash(death, own[-1], os.WCOREDUMP(observed.status or 0))
    return last_place.with_last_call(death, slots)


def _slots(observed: Observed) -> bytes:
    return _read(observed.note_file, SLOTS * SLOT_BYTES, SLOTS_AT)


def read_note(file: int | None) -> ExitNote | None:
    line = _read(file, MAX_LINE, 0).partition(b"\n")[0]
    with suppress(Exception):  # the types that protobuf raises depend on its version
        if line.startswith(b"{") and line.count(b",") <= MAX_VALUES:
            plain = json.loads(mask_json(line))
            return json_format.ParseDict(plain, ExitNote(), ignore_unknown_fields=True)
    return None


def read_run_log(file: int | None) -> list[RunLog]:
    """The pages that follow the note."""
    pages = []
    with suppress(ProtocolViolation):
        for line in _read(file, SLOTS_AT, 0).partition(b"\0")[0].splitlines()[1:_MAX_PAGES]:
            pages.append(decode(line).run_log)
    return pages


def _read(file: int | None, size: int, offset: int) -> bytes:
    if file is not None:
        with suppress(OSError):
            fcntl.fcntl(file, GET_SEALS)  # only a file in memory has them; another might block
            return os.pread(file, size, offset)
    return b""
