"""Binds `events.cpp` to CUDA, chooses how many operators get an event, and reads the results."""

import ctypes
import os
import sys
from collections.abc import Callable
from ctypes import c_bool, c_char, c_float, c_int64, c_size_t, c_uint64, c_void_p
from time import monotonic_ns
from typing import Any, NamedTuple

from profd.agent._process import guard, threads
from profd.agent._process.pytorch import symbols
from profd.agent._process.pytorch.cxx import as_torch_finds
from profd.agent._process.pytorch.probes import Probe
from profd.agent._recorders.kineto.native import LIBRARY
from profd.agent._recorders.ring import build
from profd.agent._steps.device_pace import Boundary

_RUNTIME = (
    *("GetDevice", "SetDevice", "PeekAtLastError", "GetLastError"),
    *("ThreadExchangeStreamCaptureMode", "StreamIsCapturing"),
    *("EventCreateWithFlags", "EventRecord", "EventQuery", "EventElapsedTime"),
)
_MAX_DEVICES, _IDLES, _STEPS = 16, 4096, 1024
_MOST_MARKS, _FEWEST_MARKS, _OPERATORS_FOR_MOST = 1000, 200, 50_000
"""Each is for a second. The more operators a job has, the less of a mark's cost its queue hides."""
_FIRST_SHARE, _LEAST_SHARE = 1 / 64, 1 / 8192
_QUIET_S = 0.1
_ADAPT_EVERY_NS = 500_000_000
_RATE_DECAY = 0.9
"""The share follows a rise of the operators' rate at once. A pause must not raise it much."""


class Reading(NamedTuple):
    """What has become known since the last one."""

    since: int
    until: int
    idle: list[tuple[int, int]]
    boundaries: list[Boundary]


class _Shared(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("devices", "has_no_steps")),
        *((name, c_uint64) for name in ("operators", "idle_count", "step_count")),
        *((name, c_int64) for name in ("since", "until", "error")),
        ("idles", c_int64 * 2 * _IDLES),
        ("steps", c_int64 * len(Boundary._fields) * _STEPS),
    )


class _Mark(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("time", "returned", "waiting_since", "among_calls")),
        *((name, c_int64) for name in ("step", "devices", "operators")),
        *(("after", c_char * 64), ("tail", c_float)),
        *((name, c_bool) for name in ("is_first", "is_for_collective", "in_backward")),
    )


class DeviceEvents:
    """The link thread owns it. Raises OSError or AttributeError if it cannot be bound."""

    def __init__(self, set_share: Callable[[float], object]) -> None:
        """`set_share` has torch call the library after so many of its operators."""
        library = ctypes.CDLL(build.LIBRARY)  # its calls drop the GIL, as a launch does
        library.device_bind.restype = c_void_p
        self.on_step: Callable[[int], object] = library.device_step
        library.device_step.restype = library.device_mark.restype = None
        library.device_step.argtypes = (c_uint64,)
        address = library.device_bind(_functions(), c_size_t(ctypes.sizeof(_Shared)))
        if not address:
            raise OSError("the library is from another version of profd")
        self._shared = _Shared.from_address(address)
        self._set_share, self._share, self._rate = set_share, 0.0, 0.0
        self._counted = (0, monotonic_ns())
        self._next_idle = self._next_step = self._until = 0
        self._replayed = False
        self._mark, self._backlog = library.device_mark, library.device_backlog
        self._backlog.restype = c_bool
        # A replay, and a wait for kernels that Triton has launched, involve no operator.
        cuda = sys.modules["torch.cuda"]
        waits = (cuda.synchronize, cuda.Stream.synchronize, cuda.Event.synchronize)
        self._probes = [Probe(each, self._before_wait, 0) for each in waits]
        self._probes.append(Probe(cuda.CUDAGraph.replay, lambda: self._after_replay, 0))

    def follow(self, devices: list[int], has_no_steps: bool) -> None:
        """Each of these must have a context."""
        self._shared.has_no_steps = has_no_steps
        self._shared.devices = sum(1 << index for index in devices if index < _MAX_DEVICES)
        share = self._wanted_share() if devices and not self._shared.error else 0.0
        if not self._share / 1.3 <= share <= self._share * 1.3:
            self._share = share
            self._set_share(share)
        for probe in self._probes:
            if not probe.guarded:
                probe.switch(lambda: not guard.failure)

    def read(self) -> Reading | None:
        shared = self._shared
        until, since = shared.until, max(shared.since, self._until)
        if until <= since:
            return None
        idle_count, step_count = shared.idle_count, shared.step_count
        # The writer cannot overtake so much while these are copied.
        first = max(self._next_idle, idle_count - _IDLES // 2)
        if first > self._next_idle:
            since = shared.idles[first % _IDLES][0]
        spans = (shared.idles[at % _IDLES][:] for at in range(first, idle_count))
        idle = [(max(a, since), min(b, until)) for a, b in spans if since < b and a < until]
        steps = range(max(self._next_step, step_count - _STEPS // 2), step_count)
        boundaries = [Boundary(*shared.steps[at % _STEPS]) for at in steps]
        # The last two may reach past `until`, or still grow.
        self._next_idle, self._next_step, self._until = max(idle_count - 2, 0), step_count, until
        return Reading(since, until, idle, boundaries)

    def backlog(self) -> dict[str, Any] | None:
        """A `Backlog` message, unless the device moves. It may never return: use a new thread."""
        first, (passed, pending) = (_Mark * 2)(), (second := (_Mark * 2)())
        if not self._backlog(first):
            return None
        threads.sleep(_QUIET_S)
        if not self._backlog(second) or first[1].time != pending.time:
            return None
        # A device that is only far behind has work from long ago too, but came to it just now.
        waited_s = (monotonic_ns() - max(passed.time, pending.time)) / 1e9
        names = (mark.after.decode(errors="replace") for mark in (passed, pending))
        edges = dict(zip(("after", "until"), names, strict=True))
        step = pending.step if pending.after else passed.step
        return {"step": step, "time": pending.among_calls / 1e9, "waited_s": waited_s, **edges}

    def has_replayed(self) -> bool:
        """Whether the job has replayed a graph since this was last asked."""
        found, self._replayed = self._replayed, False
        return found

    def _before_wait(self) -> None:
        self._mark(b"synchronize()")

    def _after_replay(self, succeeded: bool) -> None:
        self._replayed = True
        self._mark(b"a graph's replay")

    def _wanted_share(self) -> float:
        (before, then), now = self._counted, monotonic_ns()
        if not self._share or now - then < _ADAPT_EVERY_NS:
            return self._share or _FIRST_SHARE
        self._counted = (count := self._shared.operators), now
        rate = (count - before + 1 / self._share) * 1e9 / (now - then)
        self._rate = max(rate, self._rate * _RATE_DECAY)
        marks = max(_MOST_MARKS * min(_OPERATORS_FOR_MOST / self._rate, 1), _FEWEST_MARKS)
        return float(min(max(marks / self._rate, _LEAST_SHARE), 1))


def _functions() -> "ctypes.Array[c_void_p]":
    torch_cuda = ctypes.CDLL("libtorch_cuda.so", os.RTLD_NOLOAD)
    found = [
        *(as_torch_finds(f"cuda{name}", torch_cuda) for name in _RUNTIME),
        torch_cuda.aoti_torch_get_current_cuda_stream,
        ctypes.pythonapi.PyGILState_Check,
        LIBRARY.bind(symbols.PROFILER_TYPE),
        getattr(ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD), "cuCtxGetId", None),
    ]
    return (c_void_p * len(found))(*(ctypes.cast(each or 0, c_void_p) for each in found))
