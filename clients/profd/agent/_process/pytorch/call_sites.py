"""Notes where the job calls torch.distributed, to give lines to torch's record of collectives.

torch keeps those stacks itself, but cannot safely be asked for them. One decorator is around all of
its Python collectives, so one probe sees them. The training thread's last call also goes into the
exit note's file: gloo aborts a rank from a thread of its own, which leaves nothing else.
"""

from __future__ import annotations

import inspect  # torch has imported it
import json
import os
import sys
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from time import time
from types import CodeType, FrameType
from typing import Any

from profd.agent._process import crash_stacks, stacks, step_loop, threads
from profd.agent._process.pytorch import probes
from profd.agent._process.pytorch.collectives import SITE_DEPTH, SITE_OWN_FRAMES, place_of
from profd.agent._shared import exit_file
from profd.agent._shared.exit_file import AFTER_CALL, CALL, IN_CALL, NO_CALL
from profd.agent._shared.paths import is_own

_CALLS = 256
_MAX_SITES = 512
_PROBE_FRAMES = 3
"""Those between `_before` and the decorator's."""


class _Site:
    def __init__(self, function: Any, callers: list[FrameType]) -> None:
        self.codes: list[CodeType] = [frame.f_code for frame in callers]
        """Its key has their ids, so they must live."""
        own = inspect.unwrap(function).__code__
        lines = [own.co_firstlineno, *(frame.f_lineno or 0 for frame in callers)]
        pairs = zip((own, *self.codes), lines, strict=True)
        stack = [(stacks.function_name(code), code.co_filename, line) for code, line in pairs]
        self.frames = [{"name": f, "filename": file, "line": line} for f, file, line in stack]
        """As torch's dumps have them."""
        call = {"name": function.__name__, **place_of(self.frames)}
        text = json.dumps({"call": call, "frames": stacks.frames(tuple(stack[::-1]))}) + "\n"
        self.text = text.encode() if len(text) < exit_file.SLOT_BYTES - 64 else b"\n"
        self.loop = step_loop.loop
        self.is_outside = bool(callers) and step_loop.is_outside(callers[0])


class _Call:
    __slots__ = ("began", "ended", "site", "thread")

    def __init__(self, site: _Site) -> None:
        self.site = site
        self.thread, self.began, self.ended = threads.get_ident(), time(), float("inf")


_sites: dict[tuple[int, ...], _Site] = {}
_calls: deque[_Call] = deque(maxlen=_CALLS)
_training: Callable[[], int]


def install(training: Callable[[], int]) -> None:
    """`training` gives the ident of the thread that takes the steps, or 0."""
    global _training
    _training = training
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    decorator = getattr(c10d, "_exception_logger", None)
    if decorator is not None and os.environ.get("PROFD_RECORDER") != "off":
        probes.probe_decorated(decorator, vars(c10d).values(), _before)


def add_frames(entries: Iterable[dict[str, Any]]) -> None:
    """An entry is of the call that its thread was in at the time. DDP's, from C++, have none."""
    by_thread: dict[str, list[_Call]] = {}
    for call in _calls.copy():
        by_thread.setdefault(str(call.thread), []).append(call)
    for entry in entries:
        calls, made = by_thread.get(entry.get("thread_id", ""), []), entry["time_created_ns"] / 1e9
        at = bisect_right(calls, made, key=lambda call: call.began)
        if at and made <= (call := calls[at - 1]).ended:
            entry["frames"], entry["outside_loop"] = call.site.frames, call.site.is_outside


def _before(function: Any) -> Callable[[bool], None]:
    """It runs for every collective, so a line is worked out only the first time."""
    frame, own = sys._getframe(_PROBE_FRAMES).f_back, 0
    key = [id(function)]
    callers: list[FrameType] = []
    while frame is not None and own < SITE_OWN_FRAMES and len(callers) < SITE_DEPTH:
        code = frame.f_code
        key += id(code), frame.f_lasti
        callers.append(frame)
        own += is_own(code.co_filename)
        frame = frame.f_back
    if (site := _sites.get(found := tuple(key))) is None or site.loop is not step_loop.loop:
        step_loop.is_wanted = True
        if len(_sites) >= _MAX_SITES:
            _sites.clear()
        site = _sites[found] = _Site(function, callers)
    _calls.append(call := _Call(site))
    slot = crash_stacks.first_slot if call.thread == (_training() or threads.main_ident()) else None
    if slot is not None:
        slot[0] = NO_CALL
        slot[CALL.size : CALL.size + len(site.text)] = site.text
        CALL.pack_into(slot, 0, IN_CALL, site.is_outside, call.began)
    return partial(_after, call, slot)


def _after(call: _Call, slot: memoryview | None, _succeeded: bool) -> None:
    call.ended = time()
    if slot is not None:
        CALL.pack_into(slot, 0, AFTER_CALL, call.site.is_outside, call.ended)
