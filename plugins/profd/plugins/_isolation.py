"""Runs one job in a process of its own, so that nothing a plugin does can reach the caller."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from typing import IO, Any

# `-m` would put the working directory on the path, where any numpy.py would shadow the real one.
_BOOTSTRAP = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from profd.plugins._worker import main; main()"
)


class Failed(Exception):
    """Why a job has no result."""


def run_isolated(job: dict[str, Any], timeout: float | None) -> Any:
    """The standard library's JSON carries both ways, because paths may hold lone surrogates."""
    with tempfile.TemporaryFile() as reply, tempfile.TemporaryFile() as output:
        # Files and not pipes: a child that the plugin left behind would hold a pipe open.
        process = subprocess.Popen(
            [
                sys.executable,
                "-c",
                _BOOTSTRAP,
                json.dumps(job),
                str(reply.fileno()),
                str(os.getpid()),
            ],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[reply.fileno()],
            start_new_session=True,
            # Nothing here multiplies matrices, and starting those threads slows numpy's import.
            env={"OPENBLAS_NUM_THREADS": "1", **os.environ},
        )
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise Failed(f"it did not finish in {timeout:g} s, and was stopped") from None
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        reply.seek(0)
        try:
            answer = json.load(reply)
        except ValueError:
            raise Failed(_death(status, output)) from None
    if "error" in answer:
        raise Failed(answer["error"])
    return answer["result"]


def _death(status: int, output: IO[bytes]) -> str:
    how = f"it exited with status {status}"
    if status < 0:
        how = f"it was killed by signal {-status} ({signal.strsignal(-status)})"
    output.seek(max(output.seek(0, os.SEEK_END) - 300, 0))
    lines = output.read().decode(errors="replace").strip().splitlines()
    return f"{how}, after printing {lines[-1]!r}" if lines else how
