"""The environment variables that start the agent in a new job."""

from __future__ import annotations

import os
from collections.abc import Mapping

from profd.agent._shared.paths import BOOT_FOLDER


def with_agent(environment: Mapping[str, str]) -> dict[str, str]:
    """A copy of the environment in which every Python process starts the agent."""
    paths = filter(None, (BOOT_FOLDER, environment.get("PYTHONPATH")))
    return {**environment, "PYTHONPATH": os.pathsep.join(paths)}
