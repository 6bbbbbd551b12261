"""Runs a command as a shell would, and sees that each signal reaches it once."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from profd.client._environment import cannot_run

_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_PASSED_ON = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2)
"""Schedulers warn a job with the last two."""
_WITNESS = Path(__file__).with_name("witness.py")
_POLL_S = 0.1
_SPREADING_S = 0.05
"""systemd and Slurm signal a job's processes one after another."""
_WITNESS_TIMEOUT_S = 5.0


class Ending(NamedTuple):
    status: int
    interrupted: bool = False
    problem: str = ""
    """Why it could not start."""


def inherited_files() -> list[int]:
    """The descriptors beyond the streams that an exec would keep, such as a shell's `<(...)`."""
    found = []
    with suppress(OSError):
        for number in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):  # the listing's own
                if number > 2 and os.get_inheritable(number):
                    found.append(number)
    return found


def run(
    command: Sequence[str], variables: Mapping[str, str], stdout: int | None, files: list[int]
) -> Ending:
    """The command stays in our process group, so the terminal and its keys work as without us."""
    with _caught_signals() as caught, _Witness() as witness:
        try:
            job = subprocess.Popen(command, env=variables, stdout=stdout, pass_fds=files)
        except (OSError, ValueError) as error:
            problem, status = cannot_run(command[0], error)
            return Ending(status, problem=problem)
        seen: set[int] = set()
        early = set(caught)  # the group had these before the command was in it
        while True:
            with suppress(subprocess.TimeoutExpired):
                status = job.wait(_POLL_S)
                break
            if caught:
                time.sleep(_SPREADING_S)
                numbers = set(caught)
                caught -= numbers
                shared = witness.signals() - early if _is_ours(job.pid) else set()
                for number in sorted(numbers - shared):
                    _pass_on(job, number)
                seen, early = seen | numbers, set()
        return Ending(128 - status if status < 0 else status, bool((seen | caught) & _ENDING))


def _is_ours(pid: int) -> bool:
    """Whether the process is in our group."""
    with suppress(OSError):
        return os.getpgid(pid) == os.getpgrp()
    return False


def _pass_on(job: subprocess.Popen[bytes], number: int) -> None:
    """A shell passes no SIGINT on, as it counts on the terminal to signal the whole group."""
    from profd import host  # slow to import, and `profctl --help` loads this module

    below = host.children_by_parent(job.pid).values() if number == signal.SIGINT else ()
    with suppress(OSError):
        job.send_signal(number)
    for pid in filter(_is_ours, (pid for children in below for pid in children)):
        with suppress(OSError):
            os.kill(pid, number)


@contextmanager
def _caught_signals() -> Iterator[set[int]]:
    """One that is ignored, as under nohup, must stay so for the command."""
    caught: set[int] = set()
    with ExitStack() as stack:
        for number in _PASSED_ON if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                before = signal.signal(number, lambda number, _: caught.add(number))
                stack.callback(signal.signal, number, before)
        yield caught


class _Witness:
    """Another process in our group. A signal does not say whether it was sent to the whole group,
    as Ctrl-C is, or to us alone. One that the witness has had too, the command has had already.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)  # it inherits this
        try:
            with suppress(OSError):
                self._process = subprocess.Popen(
                    [sys.executable, "-I", "-S", _WITNESS],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def __enter__(self) -> _Witness:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process is not None:
            with self._process:
                self._process.kill()

    def signals(self) -> set[int]:
        """Those that it has had since it was last asked. If it cannot say, assume Ctrl-C."""
        if (process := self._process) is not None and process.stdin and process.stdout:
            with suppress(OSError):
                process.stdin.write(b"?")
                is_ready = select.select([process.stdout], [], [], _WITNESS_TIMEOUT_S)[0]
                if is_ready and (answer := process.stdout.read(256)):
                    return set(answer)
        return {signal.SIGINT}
