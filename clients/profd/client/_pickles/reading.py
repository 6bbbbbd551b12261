"""Has a child process read files."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

# `-m` would put the working directory on the path, and the files may lie there among others.
_BOOTSTRAP = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from profd.client._pickles.child import main; main()"
)
_KILLED = b'{"problem": "reading it takes more time or memory than allowed"}'


def read_some(kind: str, paths: Sequence[Path]) -> list[bytes]:
    """JSON for each file, up to and including one that kills the child. It may have a `problem`."""
    child = subprocess.run(
        [sys.executable, "-c", _BOOTSTRAP],
        input=json.dumps([kind, [str(path) for path in paths]]).encode(),
        capture_output=True,
        env={**os.environ, "PROFD_DISABLE": "1"},
    )
    return [*child.stdout.split(b"\n")[:-1], _KILLED][: len(paths)]
