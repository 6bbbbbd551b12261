"""Tells whose code a source file is: the agent's, a library's or the job's own."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

AGENT_FILES = os.path.dirname(os.path.dirname(__file__)) + os.sep
"""How the path of each of this agent's files begins."""

BOOT_FOLDER = os.path.abspath(os.path.join(AGENT_FILES, "_boot"))
"""With this folder on PYTHONPATH, every Python process starts the agent."""

_MAX_TEXT = 1000
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED = r"-packages/|/lib/python[0-9.]+t?/|^<frozen"
# Where `guard.spawn` is in this agent, and where it was for the oldest stored captures.
_THREAD_ENTRIES = ("/profd/agent/_process/guard.py", "/profd/agent/_guard.py")


@lru_cache(maxsize=1024)
def is_library(path: str) -> bool:
    """Whether a file belongs to Python or to an installed package, and not to the job."""
    return path.startswith(_STANDARD_LIBRARY) or re.search(_INSTALLED, path) is not None


def is_own(path: str) -> bool:
    """Whether a file is the job's own code."""
    return not (is_library(path) or path.startswith(AGENT_FILES))


def starts_agent_threads(path: str) -> bool:
    """Whether a thread whose outermost frame is in this file is an agent's, in any process."""
    return path.endswith(_THREAD_ENTRIES)


def describe(stack: Sequence[tuple[str, str, int]]) -> str:
    """Name the innermost frame in the user's own code, or else the innermost of all."""
    own = [frame for frame in stack if not is_library(frame[1])]
    if not stack:
        return ""
    function, file, line = (own or stack)[-1]
    return f"{function.partition('.<locals>.<')[0]} ({file}:{line})"  # a comprehension's owner


def describe_torch_stack(frames: Sequence[Mapping[str, Any]]) -> str:
    """The same for the frames of a dump or a snapshot, which come innermost first."""
    stack = ((each["name"], each["filename"], each["line"]) for each in reversed(frames))
    # C++ frames have no line of the job's. A notebook's cell is named like "<cell-3>".
    return describe([frame for frame in stack if frame[1].endswith((".py", ">"))])[:_MAX_TEXT]
