"""The socket directory. gRPC cannot tell who is calling, so this is what keeps others out."""

from __future__ import annotations

import os

from profd.agent._address import distrust
from profd.config._settings import Settings
from profd.model import Denied, Invalid

_MAX_SOCKET_PATH = 107


def make_directory(settings: Settings) -> None:
    """Create the directory if need be, and make sure that it is this user's alone to write."""
    directory = settings.directory
    _check_length(settings)
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        if not os.path.lexists(directory):
            directory.mkdir(mode=0o700, exist_ok=True)
        problem = distrust(str(directory), {os.geteuid()})
    except OSError as error:
        problem = error.strerror or str(error)
    if problem:
        raise _refusal(settings, problem)


def check_directory(settings: Settings) -> None:
    """Before talking to a daemon there: it must be this user's or root's."""
    _check_length(settings)
    try:
        problem = distrust(str(settings.directory), {0, os.geteuid()})
    except FileNotFoundError:
        return
    except OSError as error:
        problem = error.strerror or str(error)
    if problem:
        raise _refusal(settings, problem)


def _check_length(settings: Settings) -> None:
    if len(os.fsencode(settings.control_socket)) > _MAX_SOCKET_PATH:
        raise Invalid(
            f"The socket path {settings.control_socket} is longer than the {_MAX_SOCKET_PATH} "
            "bytes that Linux allows. Set PROFD_DIR to a shorter path."
        )


def _refusal(settings: Settings, problem: str) -> Denied:
    return Denied(
        f"The socket directory {settings.directory} cannot be used: {problem}. "
        "Set PROFD_DIR, here and for the job, to a directory of your own with mode 700."
    )
