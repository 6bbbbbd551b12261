"""Starts the agent on the thread that `inject.py` made, and reports the result to profctl."""

import os
import sys


def enter(directory: str) -> bytes:
    """An empty message would look like a closed socket, so success is a lone "="."""
    return b"=" + _start(directory).encode(errors="replace")[:2000]


def _start(directory: str) -> str:
    """Returns why there is no agent, if there is none."""
    # Like `identity.disabled`, but such a job must not even import the agent.
    if os.environ.get("PROFD_DISABLE", "") not in ("", "0"):
        return "it has PROFD_DISABLE set. Use --sample"
    agent = getattr(sys.modules.get("profd.agent._runtime"), "agent", None)
    if agent is not None and agent.link.up and directory not in agent.directories():
        return f"it has one, which another daemon serves. Set PROFD_DIR={agent.directories()[0]}"
    # Not through runpy, which swaps sys.argv[0] and a module while the job is running.
    path = os.path.join(os.path.dirname(__file__), "sitecustomize.py")
    names = {"__file__": path, "__name__": "profd_boot", "options": {"directory": directory}}
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec"), names)
    if "problem" in names:
        return f"starting it raised {names['problem']}. Use --sample"
    if "profd.agent" not in sys.modules:
        return "it has an unrelated module named profd. Use --sample"
    if identity := sys.modules.get("profd.agent._process.identity"):
        vars(identity)["attached"] = agent is None
    return ""
