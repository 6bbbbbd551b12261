"""What a process says about itself: its rank, its job and its command."""

from __future__ import annotations

import os
import sys
from typing import Any

_RANKS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


def rank_and_world() -> tuple[int | None, int | None]:
    """From the process group once there is one, and until then from the launcher."""
    # Read, not asked for: torch's own getters can raise while the group is being replaced.
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    group = getattr(getattr(c10d, "_world", None), "default_pg", None)
    if hasattr(group, "rank") and hasattr(group, "size"):
        return group.rank(), group.size()  # type: ignore[union-attr]
    for rank, world in _RANKS:
        if (found := number(rank)) is not None:
            return found, number(world)
    return None, None


def job() -> str:
    return os.environ.get("PROFD_JOB", "")


def command() -> str:
    return " ".join(sys.orig_argv)[:1000]


def worker_id() -> int | None:
    """Which DataLoader worker this process is, if it is one."""
    info = getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None)
    return getattr(info, "id", None)


def number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() and len(text) < 10 else None
