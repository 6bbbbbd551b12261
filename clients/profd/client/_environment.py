"""Starting a job: the variables that give it the agent, and what to say if it cannot start."""

from __future__ import annotations

import os
from collections.abc import Mapping

from profd.agent._shared.paths import BOOT_FOLDER

_NOT_FOUND, _NOT_EXECUTABLE = 127, 126


def with_agent(environment: Mapping[str, str]) -> dict[str, str]:
    """A copy of the environment in which every Python process starts the agent."""
    paths = filter(None, (BOOT_FOLDER, environment.get("PYTHONPATH")))
    return {**environment, "PYTHONPATH": os.pathsep.join(paths)}


def cannot_run(program: str, error: OSError | ValueError) -> tuple[str, int]:
    """The reason, and the exit status that a shell would give."""
    hint = " For a script, write `python` before it." if program.endswith(".py") else ""
    status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
    return f"Cannot run {program!r}: {getattr(error, 'strerror', error)}.{hint}", status
