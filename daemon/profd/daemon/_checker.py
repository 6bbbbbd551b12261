"""Reads a stored capture in a child process, which keeps the work and its memory off the loop."""

from __future__ import annotations

import asyncio
import os
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from profd.model import ProfdError

TIMEOUT_S = 600.0


class CheckedTarget(msgspec.Struct):
    events: int
    steps: int
    problem: str
    warnings: tuple[str, ...]


class Checked(msgspec.Struct):
    targets: tuple[CheckedTarget, ...]
    summary: msgspec.Raw


class Checker:
    """One check. It starts ahead of need, so that its imports overlap the agent's finishing."""

    def __init__(self) -> None:
        self._child = asyncio.ensure_future(
            asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "profd.daemon._check_child"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                cwd="/",
                env={**os.environ, "PROFD_DISABLE": "1", "OPENBLAS_NUM_THREADS": "1"},
            )
        )

    async def check(self, folder: Path) -> Checked:
        try:
            child = await self._child
            out, err = await asyncio.wait_for(child.communicate(os.fsencode(folder)), TIMEOUT_S)
        except asyncio.TimeoutError:
            raise ProfdError(f"reading it took more than {TIMEOUT_S:.0f} s") from None
        except OSError as error:
            raise ProfdError(f"its reader could not be started ({error.strerror})") from None
        if child.returncode != 0:
            last_words = err.decode(errors="replace").strip().rpartition("\n")[2]
            raise ProfdError(last_words or f"its reader ended with status {child.returncode}")
        return msgspec.json.decode(out, type=Checked)

    async def close(self) -> None:
        with suppress(OSError):
            child = await self._child
            if child.returncode is None:
                child.kill()
            await child.communicate()
