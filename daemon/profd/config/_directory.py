"""Creates and checks the socket directories.

gRPC cannot tell which user is calling, so the directories' permissions keep other users out.
"""

from __future__ import annotations

import os
from pathlib import Path

from profd.agent._shared.address import why_untrusted
from profd.config._settings import Settings
from profd.model import Denied, Invalid

_MAX_SOCKET_PATH = 107


def make_directory(settings: Settings) -> None:
    """Create the socket directories if needed, and check that only this user can write to them."""
    _check_length(settings)
    for directory, variable in _directories(settings).items():
        try:
            directory.parent.mkdir(parents=True, exist_ok=True)
            if not os.path.lexists(directory):
                directory.mkdir(mode=0o700, exist_ok=True)
            problem = why_untrusted(str(directory), {os.geteuid()})
        except OSError as error:
            problem = error.strerror or str(error)
        if problem:
            raise _unusable(directory, variable, problem)


def check_directory(settings: Settings) -> None:
    """Check, before connecting, that the socket directories belong to this user or to root."""
    _check_length(settings)
    for directory, variable in _directories(settings).items():
        try:
            problem = why_untrusted(str(directory), {0, os.geteuid()})
        except FileNotFoundError:
            continue
        except OSError as error:
            problem = error.strerror or str(error)
        if problem:
            raise _unusable(directory, variable, problem)


def _directories(settings: Settings) -> dict[Path, str]:
    """Each socket directory, with the variable that sets it. Usually the two are the same."""
    return {settings.control_dir: "PROFD_CONTROL_DIR", settings.directory: "PROFD_DIR"}


def _check_length(settings: Settings) -> None:
    for path in (settings.control_socket, settings.agent_socket):
        if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
            raise Invalid(
                f"The socket path {path} is longer than the {_MAX_SOCKET_PATH} bytes that Linux "
                f"allows. Set {_directories(settings)[path.parent]} to a shorter path."
            )


def _unusable(directory: Path, variable: str, problem: str) -> Denied:
    where = ", here and for the job," if variable == "PROFD_DIR" else ""
    return Denied(
        f"The socket directory {directory} cannot be used: {problem}. "
        f"Set {variable}{where} to a directory of your own with mode 700."
    )
