"""Finds this user's daemon, and starts one in the background when there is none."""

from __future__ import annotations

import os
import select
import socket
import struct
import subprocess
import sys
import time
from contextlib import suppress
from enum import Enum

from profd.config._directory import check_directory, make_directory
from profd.config._settings import Settings
from profd.model import Denied, Unreachable

_START_TIMEOUT_S = 20.0
_MAX_LOG_BYTES = 5 << 20
_MAX_REPORT_BYTES = 1 << 16


class StartStatus(str, Enum):
    """How a background daemon's start went. The daemon is detached, so it has no exit status."""

    READY = "ready"
    LOCKED = "locked"
    """Another daemon holds the socket directory's lock."""
    FAILED = "failed"


def report_start(status: StartStatus, message: str = "") -> None:
    """In a background daemon: tell `ensure_daemon` how the start went, on stdout's pipe."""
    with suppress(OSError):  # the client may not have waited
        os.write(1, os.fsencode(f"{message}\n{status.value}".lstrip()) + b"\n")
    os.dup2(2, 1)


def daemon_is_up(settings: Settings) -> bool:
    check_directory(settings)
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(str(settings.control_socket))
        except PermissionError:
            raise Denied(
                f"The daemon in {settings.directory} is another user's. "
                "Run profctl as that user, or set PROFD_DIR to a directory of your own."
            ) from None
        except (BlockingIOError, TimeoutError):
            return True
        except OSError:
            return False
    return True


def stopped_daemon(settings: Settings) -> int | None:
    """The daemon's pid if a signal has stopped it. The kernel still accepts its connections."""
    from profd import host  # slow to import, and every profctl command loads this module

    with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        probe.connect(str(settings.control_socket))
        pid: int = struct.unpack_from(
            "i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )[0]
        if host.state(pid) == "stopped":
            return pid
    return None


def ensure_daemon(settings: Settings, *, start: bool = True, wait: bool = True) -> None:
    """Start a daemon unless one is running. With `wait`, return only once it takes connections."""
    deadline = time.monotonic() + _START_TIMEOUT_S
    while not daemon_is_up(settings):
        if not start:
            raise Unreachable("No daemon is running. `profctl daemon start` starts one.")
        with os.fdopen(_spawn(settings), "rb", buffering=0) as pipe:
            if not wait:
                return
            readable = select.select([pipe], [], [], max(deadline - time.monotonic(), 0))[0]
            report = os.fsdecode(pipe.read(_MAX_REPORT_BYTES)) if readable else ""
        message, _, status = report.strip().rpartition("\n")
        # LOCKED means try again: another daemon holds the lock briefly while it starts or stops.
        if status not in (StartStatus.READY, StartStatus.LOCKED):
            raise Unreachable(f"The daemon did not start. {message or f'See {settings.log}.'}")
        if time.monotonic() > deadline:
            raise Unreachable(
                f"The daemon is not answering on {settings.control_socket}. See {settings.log}."
            )


def _spawn(settings: Settings) -> int:
    """Start a detached daemon. Returns the pipe that its `report_start` writes to."""
    settings.require()
    make_directory(settings)
    command = [sys.executable, "-m", "profd.daemon.main", "--notify"]
    command += [f"--dir={settings.directory}", f"--store={settings.store}"]
    command += [f"--store-limit={settings.store_limit}", f"--log-format={settings.log_format}"]
    # Paths are passed as absolute flags: the daemon runs in /, so a relative one would differ.
    command += [f"--control-dir={settings.control_dir}"]
    command += [f"--tls-dir={settings.tls_dir}"] if settings.uses_tls else []
    command += [f"--config={settings.file}"] if settings.file else []
    try:
        log = os.open(settings.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError as error:
        raise Denied(f"Cannot write {settings.log}: {error.strerror}. Set PROFD_DIR.") from None
    reader, writer = os.pipe()
    try:
        if os.fstat(log).st_size > _MAX_LOG_BYTES:
            os.ftruncate(log, 0)
        # The shell exits at once, so the daemon is never a child of a job that we go on to exec.
        subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", *command],
            stdin=subprocess.DEVNULL,
            stdout=writer,
            stderr=log,
            cwd="/",
            env={**os.environ, "PROFD_DISABLE": "1"},
            start_new_session=True,
            check=False,
        )
    finally:
        os.close(writer)
        os.close(log)
    return reader
