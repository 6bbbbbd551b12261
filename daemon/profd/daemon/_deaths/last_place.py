"""Reads where a signal found a process, from what its agent had put in the exit note's file."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, NamedTuple

import msgspec
from msgspec.structs import replace

from profd._diagnosis.hangs.frames import collective_in, describe_stack
from profd.agent._shared.exit_file import CALL, CRASH, IN_CALL, NO_CALL, SLOT_BYTES
from profd.daemon._agents.sanitizing import sanitize, sanitize_frames
from profd.model import Death, Frame
from profd.model._collectives import Collective
from profd.model._secrets import mask, mask_json

_FRAME = re.compile(r'(?m)^  File "(.*)", line ([0-9]{1,9}|\?\?\?) in (.*)\n')
_ESCAPE = re.compile(
    r"\\(?:x[0-9a-f]{2}|(?:u|U0000)(?!d[89a-f])[0-9a-f]{4}|U000[1-9a-f][0-9a-f]{4})"
)
_FATAL_WITHIN_S = 10.0
"""faulthandler passes a signal on to the handler before it, which may let the process live."""
_CLOCKS_AGREE_S = 0.05
_Small = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]


class Crash(NamedTuple):
    signal: int
    pid: int
    is_child: bool
    time: float
    frames: tuple[Frame, ...]
    """Empty for a thread that ran no Python."""


class _Place(msgspec.Struct):
    name: str
    where: str
    callers: tuple[str, ...]
    site: _Small


class _LastCall(msgspec.Struct):
    call: _Place
    frames: list[Frame]


def crashes(slots: bytes) -> Iterator[Crash]:
    """Those of the file's process, and of its forked children."""
    for at in range(SLOT_BYTES, len(slots) - SLOT_BYTES + 1, SLOT_BYTES):
        number, pid, is_child, length, time_ns = CRASH.unpack_from(slots, at)
        if number and 0 <= length <= SLOT_BYTES - CRASH.size:
            text = slots[at + CRASH.size :][:length].decode("ascii", "replace")
            found = _FRAME.findall(_ESCAPE.sub(lambda code: chr(int(code[0][2:], 16)), text))
            frames = [
                Frame(function=mask(function), file=mask(file), line=int(line.strip("?") or 0))
                for file, line, function in reversed(found)
            ]
            yield Crash(number, pid, bool(is_child), time_ns / 1e9, sanitize_frames(frames))


def with_crash(death: Death, crash: Crash, dumped_core: bool = False) -> Death:
    """Unchanged unless it died of that. A large core dump takes minutes."""
    is_late = death.ended > crash.time + _FATAL_WITHIN_S and not dumped_core
    if is_late or death.exit_status is not None or death.signal not in (None, crash.signal):
        return death
    if not crash.frames:
        return replace(death, in_native_thread=True)
    return replace(death, frames=crash.frames, where_age_s=None)


def with_last_call(death: Death, slots: bytes) -> Death:
    """A process that ended inside a call of a collective ended on that line."""
    if len(slots) < SLOT_BYTES or slots[0] == NO_CALL:
        return death
    state, outside_loop, time = CALL.unpack_from(slots)
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        text = mask_json(slots[CALL.size : SLOT_BYTES].partition(b"\n")[0])
        last = msgspec.json.decode(text, type=_LastCall)
        call = Collective(
            group="",
            sequence=0,
            name=sanitize(last.call.name),
            finished=state != IN_CALL or _has_gone_on(death, time),
            time=sanitize(time),
            where=sanitize(last.call.where),
            site=last.call.site,
            outside_loop=outside_loop,
            callers=sanitize(last.call.callers),
        )
        death = replace(death, last_call=call)
        is_known = death.frames and death.where_age_s is None
        if not (call.finished or is_known) and all(0 <= f.line < 1 << 32 for f in last.frames):
            frames = sanitize_frames(last.frames)
            places = [
                (describe_stack(each), collective_in(each)) for each in (frames, death.frames)
            ]
            # A sample of the same call has the outer frames too.
            whole = death.frames if places[0] == places[1] else frames
            return replace(death, frames=whole, where_age_s=None)
    return death


def _has_gone_on(death: Death, since: float) -> bool:
    """An exception from a signal handler can keep the agent from noting a call's end."""
    age_s = death.time - since - _CLOCKS_AGREE_S
    is_sampled_later = death.where_age_s is not None and death.where_age_s < age_s
    has_stepped = death.since_step_s is not None and death.since_step_s < age_s
    return has_stepped or (is_sampled_later and not any(map(_is_decorator, death.frames)))


def _is_decorator(frame: Frame) -> bool:
    return frame.file.endswith("/c10d_logger.py")
