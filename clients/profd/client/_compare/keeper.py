"""A script that runs one command, and ends all of its descendants once its own stdin closes.

That happens however profctl ends. It adopts orphans, so even a process that has detached is found.
It reads its order from stdin, and prints the command's status.
"""

from __future__ import annotations

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

_SET_CHILD_SUBREAPER = 36
_GRACE_S = 2.0
"""For a launcher to pass SIGTERM on, and for a job to remove its shared memory."""


def main() -> None:
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    order = json.loads(sys.stdin.readline() or sys.exit())
    endings = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
    for number in endings:
        signal.signal(number, lambda *_: sys.exit())
    try:
        with open(order["output"], "wb") as output:
            child = subprocess.Popen(
                order["argv"],
                env=order["environment"],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        threading.Thread(target=_reap, args=(child.pid,), daemon=True).start()
        sys.stdin.read()
    finally:
        for number in endings:
            signal.signal(number, signal.SIG_IGN)
        _end_descendants()
        for folder in order["folders"]:
            shutil.rmtree(folder, ignore_errors=True)


def _reap(command: int) -> None:
    with suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == command:
                with suppress(BrokenPipeError):
                    os.write(1, b"%d\n" % os.waitstatus_to_exitcode(status))


def _end_descendants() -> None:
    _send(signal.SIGTERM)
    _send(signal.SIGCONT)
    patience = time.monotonic() + _GRACE_S
    while _send(0 if time.monotonic() < patience else signal.SIGKILL):
        time.sleep(0.01)


def _send(number: int) -> bool:
    """Returns whether there was a process that it may signal."""
    found = False
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.send_signal(number)
            found = True
    return found


if __name__ == "__main__":
    main()
