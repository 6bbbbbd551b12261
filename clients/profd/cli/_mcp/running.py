"""Runs profctl for a tool, in a process that can be ended with all that it has started."""

from __future__ import annotations

import json
import os
import signal
import sys
import tempfile
from contextlib import suppress
from subprocess import DEVNULL
from typing import IO, Any

import anyio
from mcp.server.mcpserver.exceptions import ToolError

from profd.model._secrets import mask

_GRACE_S = 30.0
_TAIL_BYTES, _TAIL_CHARACTERS = 1 << 16, 2000


async def profctl(
    command: str, *arguments: object, folder: str | None = None, timeout_s: float | None = None
) -> tuple[Any, str]:
    """Its JSON, and the end of its stderr. After `timeout_s` it gets Ctrl-C, and then answers."""
    # With -P, no file of the folder can pass for a module of ours.
    argv = [sys.executable, "-P", "-m", "profd.cli", command, "--json", *map(str, arguments)]
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        try:
            process = await anyio.open_process(
                argv, stdin=DEVNULL, stdout=out, stderr=err, cwd=folder, start_new_session=True
            )
        except (OSError, ValueError) as error:
            raise ToolError(f"Cannot run that: {error}.") from None
        try:
            with anyio.move_on_after(timeout_s):
                await process.wait()
        finally:
            with anyio.CancelScope(shield=True):
                await _end(process)
        out.seek(0)
        try:
            return json.load(out), _tail(err)
        except ValueError:
            raise ToolError(_tail(err) or "profctl gave no answer.") from None


async def _end(process: anyio.abc.Process) -> None:
    for number in (signal.SIGINT, signal.SIGKILL):
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)
            with anyio.move_on_after(_GRACE_S):
                await process.wait()


def _tail(file: IO[bytes]) -> str:
    file.seek(max(os.fstat(file.fileno()).st_size - _TAIL_BYTES, 0))
    return mask(file.read().decode(errors="replace"))[-_TAIL_CHARACTERS:].strip()
