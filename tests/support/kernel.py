"""What this kernel can tell of a process that has ended."""

import os
import re

import pytest

_VERSION = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
KEEPS_STATUS = hasattr(os, "pidfd_open") and _VERSION >= (6, 15)
needs_status = pytest.mark.skipif(not KEEPS_STATUS, reason="the parent may read the status first")


def mountinfo(folder, root="/"):
    """The lines for cgroups of both versions, mounted from the cgroup `root` on."""
    folder = str(folder).replace(" ", "\\040")
    return (
        f"30 20 0:26 {root} {folder} rw shared:4 - cgroup2 cgroup2 rw\n"
        f"31 20 0:27 {root} {folder}/memory rw - cgroup cgroup rw,memory\n"
    )
