"""A command with all its descendants, which can be frozen, and which never outlive this process."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_KEEPER = Path(__file__).with_name("keeper.py")
_TAIL_BYTES, _TAIL_LINES = 1 << 14, 30
_END_S = 30.0


class Family:
    def __init__(
        self,
        argv: Sequence[str],
        environment: Mapping[str, str],
        output: Path,
        folders: Iterable[Path] = (),
        cwd: str | None = None,
    ) -> None:
        """The `folders` are removed after it."""
        self._output = output
        self._members: list[psutil.Process] = []
        self._keeper = subprocess.Popen(
            [sys.executable, _KEEPER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=cwd,
            env={**os.environ, "PROFD_DISABLE": "1"},
            start_new_session=True,
        )
        assert self._keeper.stdin and self._keeper.stdout
        self._orders, self.status_pipe = self._keeper.stdin, self._keeper.stdout
        order = {"argv": argv, "environment": environment, "output": output, "folders": [*folders]}
        self._orders.write(json.dumps(order, default=str).encode() + b"\n")
        self._orders.flush()

    def read_status(self) -> int:
        """Once `status_pipe` is readable. A signal is negative."""
        return int(self.status_pipe.readline() or -signal.SIGKILL)

    def freeze(self) -> None:
        """Its workers must not fill their queues, nor its threads spin, in the other's turn."""
        known = self._members
        _send(known, signal.SIGSTOP)  # at once: to list them takes longer
        with suppress(psutil.Error):
            self._members = psutil.Process(self._keeper.pid).children(recursive=True) or known
        _send(set(self._members).difference(known), signal.SIGSTOP)

    def thaw(self) -> None:
        _send(self._members, signal.SIGCONT)

    def cpu_s(self) -> float:
        """Of the members at the last `freeze`, and of those that they have reaped."""
        total = 0.0
        for member in self._members:
            with suppress(psutil.Error):
                total += sum(member.cpu_times()[:4])
        return total

    def resident_bytes(self) -> int:
        """Pages that they share count once."""
        total = 0
        for member in self._members:
            with suppress(psutil.Error):
                total += member.memory_full_info().pss
        return total

    def end_of_output(self) -> str:
        with suppress(OSError), self._output.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-_TAIL_LINES:])
        return ""

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self._orders.close()
        with suppress(subprocess.TimeoutExpired):
            self._keeper.wait(_END_S)
        _send(self._members, signal.SIGKILL)  # in case the keeper was killed
        self.status_pipe.close()


def _send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)
