"""Runs py-spy, which reads a Python process's stacks from outside and puts no code in it.

It gets --nonblocking, or it would stop the process for each sample. Only native frames need that.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
from itertools import takewhile

import msgspec
from msgspec import Struct

from profd.agent._shared.installed import marked
from profd.client._outside.ptrace_rights import check_rights, rights_error
from profd.model import ProfdError
from profd.model._secrets import mask_json

_TIMEOUT_S = 20
_ATTEMPTS = 5


class Thread(Struct, frozen=True, kw_only=True):
    tid: int
    """The kernel's thread id, or 0 where py-spy cannot find it without stopping the process."""
    name: str
    main: bool
    holds_gil: bool
    frames: tuple[tuple[str, str, int], ...]
    """Function, file and line, outermost first."""
    native: tuple[tuple[str, str, int], ...] = ()
    """Those below the innermost Python frame, each with its library as the file."""


class _Frame(Struct):
    name: str
    filename: str
    line: int
    module: str | None = None
    """The library of a native frame."""


class _Stack(Struct):
    thread_name: str | None
    os_thread_id: int | None
    owns_gil: bool
    frames: list[_Frame]


def dump(pid: int, native: bool = False) -> list[Thread]:
    """Every Python thread of a process as it is now, the main one first.

    With `native`, the process is stopped for about a tenth of a second.
    """
    check_rights(pid)
    # A stack that changes while it is being read makes py-spy fail.
    line = command("dump", pid, "--json")
    if native:
        line[line.index("--nonblocking")] = "--native"
    for _ in range(1 if native else _ATTEMPTS):
        try:
            done = subprocess.run(
                line,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            raise ProfdError(
                f"py-spy did not read process {pid} in {_TIMEOUT_S} s. Try again."
            ) from None
        if done.returncode == 0:
            return _threads(pid, done.stdout)
    raise error_from(pid, done.stderr)


def command(verb: str, pid: int, *options: str) -> list[str]:
    """A py-spy command line. It also looks beside Python, whose folder may not be on PATH."""
    folders = (os.path.dirname(sys.executable), sysconfig.get_path("scripts"), *os.get_exec_path())
    if (program := shutil.which("py-spy", path=os.pathsep.join(folders))) is None:
        raise ProfdError(f"py-spy is missing. Run `{sys.executable} -m pip install py-spy`.")
    return [program, verb, "--nonblocking", "--pid", str(pid), *options]


def path_in(pid: int, path: str) -> str:
    """A frame's path as an agent would give it. A process that has ended has left no root."""
    return marked(path, root if os.path.isdir(root := f"/proc/{pid}/root") else "")


def error_from(pid: int, stderr: bytes) -> ProfdError:
    """Translates py-spy's error message, which is all that it gives: it has no error codes."""
    check_rights(pid)
    text = stderr.decode(errors="replace").strip()
    if "permission denied" in text.lower() or "not permitted" in text:
        return rights_error(pid)
    if any(f"python {word}" in text for word in ("version", "interpreter", "processes")):
        return ProfdError(
            f"py-spy finds no Python that it knows in process {pid}. Check the pid, or for a very "
            "new Python, upgrade py-spy."
        )
    first = text.partition("\n")[0].removeprefix("Error: ").rstrip(".") or "it gave no reason"
    return ProfdError(f"py-spy cannot read process {pid}: {first}. Try again.")


def _threads(pid: int, output: bytes) -> list[Thread]:
    try:
        stacks = msgspec.json.decode(mask_json(output), type=list[_Stack])
    except (ValueError, msgspec.DecodeError) as error:
        raise ProfdError(f"py-spy's output cannot be read ({error}). Upgrade py-spy.") from None
    # The interpreter lists its newest thread first, so the oldest stands in for the main thread
    # when the thread ids are missing, or are those of a container's pid namespace.
    stacks.reverse()
    main = next((s for s in stacks if s.os_thread_id == pid), stacks[0] if stacks else None)
    return [
        Thread(
            tid=stack.os_thread_id or (pid if stack is main else 0),
            name=stack.thread_name or ("MainThread" if stack is main else ""),
            main=stack is main,
            holds_gil=stack.owns_gil,
            frames=tuple(
                (f.name, path_in(pid, f.filename), f.line)
                for f in stack.frames[::-1]
                if not f.module
            ),
            native=tuple((f.name, f.module or "", 0) for f in _native(stack.frames)),
        )
        for stack in sorted(stacks, key=lambda stack: stack is not main)
    ]


def _native(frames: list[_Frame]) -> list[_Frame]:
    return list(takewhile(lambda frame: frame.module, frames))[::-1]
