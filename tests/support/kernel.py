"""What this kernel can tell of a process that has ended."""

import os
import re

import pytest

_VERSION = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
KEEPS_STATUS = hasattr(os, "pidfd_open") and _VERSION >= (6, 15)
needs_status = pytest.mark.skipif(not KEEPS_STATUS, reason="the parent may read the status first")
