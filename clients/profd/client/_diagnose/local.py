"""Decides whether a process is on this host, and if so asks py-spy where it is stuck.

Quick commands import this module, so psutil and py-spy's code are imported only when needed.
"""

from __future__ import annotations

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from profd.client._client import Client
from profd.model import Capture, Incident, ProfdError, State

if TYPE_CHECKING:
    from profd.client._hosts.fleet import Fleet

_RECENT_S = 10
_MAX_LOCATED = 4
_DAEMON_STARTUP_S = 60


def is_this_host(hostname: str) -> bool:
    return hostname == socket.gethostname()


def has_local_pids(source: Client | Fleet, hostname: str) -> bool:
    """Whether the pids in a result of `source` with this `host` are those of local processes.

    An address does not tell, since a tunnel puts any daemon on 127.0.0.1. Nor is the daemon's host
    name enough, since a container may share it. So the daemon's own process must be found here.
    """
    client = source if isinstance(source, Client) else source._client_of(hostname)
    if client is None or client.address is None:
        return client is not None and is_this_host(hostname)
    try:
        info = client.info()
    except ProfdError:
        return False
    # A client passes on the daemon's host names, and in a shared store some are other hosts'.
    if not is_this_host(info.host) or (client is source and hostname != info.host):
        return False
    from profd import host

    if (started := host.start_time(info.pid)) is None:
        return False
    age_s = host.age(started)
    return -1 < age_s - info.uptime_s < _DAEMON_STARTUP_S


def locate_hang(source: Client | Fleet, incident: Incident) -> str:
    """Where the process is now, for a recent local hang that has no stack. Otherwise empty."""
    is_recent = time.time() - incident.time < _RECENT_S
    needed = incident.kind == "hang" and not incident.frames and is_recent
    return _locate(incident.pid) if needed and has_local_pids(source, incident.host) else ""


def watch_and_locate(
    client: Client, capture_id: str, located: set[int], on_message: Callable[[str], None]
) -> Iterator[Capture]:
    """`Client.watch`, which also says where a target is stuck if its agent cannot.

    `located` collects the pids that have been looked at, so that none is reported twice.
    """
    for capture in client.watch(capture_id):
        for target in capture.targets:
            stuck = target.reason and target.state in (State.WAITING, State.FAILED)
            if stuck and target.pid not in located and len(located) < _MAX_LOCATED:
                located.add(target.pid)
                if _is_stale_and_local(client, target.pid):
                    location = _locate(target.pid)
                    on_message(f"{target.label.capitalize()} does not answer. {location}")
        yield capture


def _is_stale_and_local(client: Client, pid: int) -> bool:
    with suppress(ProfdError):
        found = client.processes(pid)
        return any(p.stale and p.pid == pid and has_local_pids(client, p.host) for p in found)
    return False


def _locate(pid: int) -> str:
    from profd.client._diagnose.stacks import locate_with_py_spy

    return locate_with_py_spy(pid)
