"""Checks that this user may read another process's memory, and explains what to do if not."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from profd import host
from profd.model import Denied, NotFound

_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")


def check_rights(pid: int) -> None:
    """Opening a process's memory takes the same rights as ptrace, and does not disturb it."""
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except (FileNotFoundError, ProcessLookupError):
        raise no_such_process(pid) from None
    except PermissionError:
        raise rights_error(pid) from None


def no_such_process(pid: int) -> NotFound:
    return NotFound(
        f"There is no process {pid}. Look its pid up with `pgrep -af python`. If it has died, "
        f"`profctl postmortem --pid {pid}` may say why."
    )


def rights_error(pid: int) -> Denied:
    owner, scope = host.owner(pid), "0"
    with suppress(OSError):
        scope = _YAMA.read_text().strip()
    if owner not in (None, os.geteuid()):
        remedy = f"It belongs to user {owner}: run profctl as that user."
    elif scope == "3":
        remedy = "kernel.yama.ptrace_scope is 3, which allows it to nobody until a reboot."
    elif scope != "0" and os.geteuid():
        remedy = (
            f"kernel.yama.ptrace_scope is {scope}: allow it with "
            "`sudo sysctl kernel.yama.ptrace_scope=0`."
        )
    else:
        remedy = "It takes CAP_SYS_PTRACE, which `docker run --cap-add SYS_PTRACE` gives."
    return Denied(
        f"You lack the ptrace rights to look inside process {pid}. {remedy} "
        "A job started with `profctl run -- ...` needs none."
    )
