"""Where the daemon's sockets are, and whether that place can be trusted."""

from __future__ import annotations

import os
import stat

AGENT_SOCKET = "agent.sock"


def default_directories() -> list[str]:
    """The places for the socket directory, best first.

    The daemon and profctl use the first. An agent tries them all, because a job under cron or a
    scheduler often lacks the XDG_RUNTIME_DIR of its owner's shell.
    """
    if chosen := os.environ.get("PROFD_DIR"):
        return [os.path.abspath(chosen)]
    uid = os.geteuid()
    runtime = [os.environ.get("XDG_RUNTIME_DIR", ""), f"/run/user/{uid}"]
    found = [os.path.join(path, "profd") for path in runtime if _owned(path, uid)]
    return list(dict.fromkeys([*found, f"/tmp/profd-{uid}"]))


def trusted_owners() -> set[int]:
    """The users whose daemon may profile this process."""
    named = os.environ.get("PROFD_DAEMON_UID", "")
    return {0, os.geteuid()} | ({int(named)} if named.isdecimal() else set())


def why_untrusted(directory: str, owners: set[int]) -> str:
    """Why someone else could have put a socket in this directory; empty if nobody could."""
    link, info = os.lstat(directory), os.stat(directory)
    for owner in (link.st_uid, info.st_uid):
        if owner not in owners:
            return f"it belongs to user {owner}"
    if not stat.S_ISDIR(info.st_mode):
        return "it is not a directory"
    if info.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return f"other users can write to it (mode {stat.S_IMODE(info.st_mode):o})"
    return ""


def _owned(path: str, uid: int) -> bool:
    try:
        return os.stat(path).st_uid == uid
    except OSError:
        return False
