"""Makes it safe for a thread of the agent's to ask CUDA about the job's events.

A query from any thread spoils a graph capture, unless that thread has opted out. Opting out makes a
context on the thread's device, which for a new thread is GPU 0. So it first takes one of the job's
devices. All of these calls drop the GIL, since a driver that hangs may never return from one.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterator
from ctypes import byref, c_int

from profd.agent._process.pytorch.cxx import as_torch_finds

_RELAXED = 2
_MAX_DEVICES = 32


def prepare_thread(torch_library: ctypes.CDLL, is_rocm: bool) -> None:
    """Raises OSError or AttributeError if it cannot. The thread must then make no query."""
    runtime = "hip" if is_rocm else "cuda"
    state = torch_library.hipDevicePrimaryCtxGetState if is_rocm else None
    if (device := next(devices_with_context(state), None)) is None:
        raise OSError("no device has a context")
    for name, argument in (
        ("SetDevice", device),
        ("ThreadExchangeStreamCaptureMode", byref(c_int(_RELAXED))),
    ):
        if as_torch_finds(runtime + name, torch_library)(argument):
            raise OSError(f"{runtime}{name} failed")


def devices_with_context(state: Callable[..., int] | None = None) -> Iterator[int]:
    """Asking makes no context. `state` is ROCm's function for it, in place of CUDA's."""
    state = state or ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD).cuDevicePrimaryCtxGetState
    flags, active = c_int(), c_int()
    for device in range(_MAX_DEVICES):
        if state(device, byref(flags), byref(active)):
            return  # there is no such device
        if active.value:
            yield device
