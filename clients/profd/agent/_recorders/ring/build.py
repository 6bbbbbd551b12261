"""Where the installation has put the native library, or why it could not compile it."""

from __future__ import annotations

import os

_FOLDER = os.path.dirname(os.path.abspath(__file__))
SOURCE = os.path.join(_FOLDER, "ring.cpp")
SOURCES = (
    SOURCE,
    f"{_FOLDER}/../sampling/gil.cpp",
    f"{_FOLDER}/../kineto/scope_guard.cpp",
    f"{_FOLDER}/../../_device/events.cpp",
    f"{_FOLDER}/../../_checks/spawn.cpp",
    f"{_FOLDER}/../../_process/crash_stacks.cpp",
)
LIBRARY = os.path.join(_FOLDER, "libring.so")
FAILURE = os.path.join(_FOLDER, "unbuilt.txt")


def problem() -> str:
    """Why this installation has no library. Empty if it has one."""
    if os.path.exists(LIBRARY):
        return ""
    try:
        with open(FAILURE, encoding="utf-8") as file:
            reason = f" ({file.read()})"
    except OSError:
        reason = ""
    return (
        f"its library was not compiled when profd was installed{reason}. "
        "Install a C++ compiler, and then profd again"
    )
