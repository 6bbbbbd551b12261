"""Holds the training thread at the end of each turn, until the next is granted.

Each message is a line of JSON. The job sends a `Report` (client/_compare/reports.py), and gets a
`Grant`, or null if it may run on freely. Its first report asks for its first turn.
"""

from __future__ import annotations

import _socket
import json
import os
import resource
import sys
from contextlib import suppress
from time import monotonic_ns, thread_time_ns
from typing import Any

import torch

from profd.agent._link.link import encode
from profd.agent._process import guard, identity, limits, threads
from profd.agent._process.descriptors import Descriptor
from profd.agent._turns.clock import StepClock
from profd.agent._turns.work import Work

_SIGKILL = 9
_VERSIONS = f"Python {sys.version.split()[0]}, torch {torch.__version__}"


class Gate:
    def __init__(self, path: str) -> None:
        self._path = path
        self._socket: tuple[_socket.socket, Descriptor] | None = None
        self._is_off = False
        self._until = self._timed_from = self._step = 0
        self._lock = threads.allocate_lock()
        self._clock, self._work = StepClock(), Work()
        self._began = (0, 0, 0, 0)

    def before_step(self, step: int) -> bool:
        """On the training thread, as this step is about to begin. Returns whether it has waited."""
        with self._lock:
            return not self._is_off and self._clock.mark() and self._pass(step)

    def _pass(self, step: int) -> bool:
        self._step = step
        self._work.end_step()
        if step == self._timed_from:
            self._began = _thread_times()
        if step < self._until:
            return False
        try:
            self._report()
            self._await_turn()
        except OSError as error:
            if guard.raised_by_signal_handler(error):
                raise
            self.close()
            return False
        self._began = _thread_times()
        self._clock.mark()
        return True

    def on_exit(self) -> None:
        """Report the part of a turn that there was."""
        if self._socket is not None:
            guard.attempt(lambda: self._report(is_last=True))

    def close(self) -> None:
        held, self._socket, self._is_off = self._socket, None, True
        self._work.stop()
        if held is not None:
            held[0].detach()
            held[1].close()

    def _report(self, is_last: bool = False) -> None:
        lengths = self._clock.take()
        wall, ran, waited, faults = (
            now - was for now, was in zip(_thread_times(), self._began, strict=True)
        )
        report: dict[str, Any] = {
            "step": self._step,
            "is_last": is_last,
            "lengths": lengths,
            "wall": wall,
            "ran": ran,
            "waited": waited,
            "faults": faults,
            "rank": identity.rank_and_world()[0],
            "versions": _VERSIONS,
            "on_device": self._clock.device is not None,
            "threads": len(getattr(sys.modules.get("threading"), "_active", ())),
            "memory": {"resident": limits.peak_resident_bytes(), **self._clock.device_peaks()},
            "device_share": self._clock.device_share(),
            **self._work.take(),
        }
        self._connection().sendall(encode(report), _socket.MSG_NOSIGNAL)

    def _await_turn(self) -> None:
        line = b""
        while not line.endswith(b"\n"):
            data = b""
            with suppress(ConnectionError):
                data = self._connection().recv(1 << 12)
            if not data:  # profctl is gone, and nobody else wants this run
                os.kill(os.getpid(), _SIGKILL)
            line += data
        turn = json.loads(line)
        if turn is None:
            self.close()
        else:
            self._until, self._timed_from = turn["until"], turn["timed_from"]
            self._work.watch(batches=turn["batches"], losses=turn["losses"])

    def _connection(self) -> _socket.socket:
        if self._socket is None:
            made = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
            self._socket = made, Descriptor(made.fileno())
            made.settimeout(None)  # the job may have set a default
            made.connect(self._path)
        self._socket[1].fileno()
        return self._socket[0]


def _thread_times() -> tuple[int, int, int, int]:
    """The clock, this thread's time on a core and waiting for one, and the process's faults."""
    waited = limits.read("/proc/thread-self/schedstat").split()[1:] or ["0"]
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    return monotonic_ns(), thread_time_ns(), int(waited[0]), faults
