"""The child process of `_store/checker.py`.

Each line of stdin holds the path of a capture's folder. It answers each with a line of JSON.

A daemon that was running before an upgrade starts this file too, so keep its path and its keys.
"""

import json
import os
import sys
from contextlib import suppress

import msgspec

from profd.agent._process.limits import peak_resident_bytes
from profd.model import ProfdError

_RESTART_ABOVE_BYTES = 200 << 20


def main() -> None:
    # Yield the CPU to the job. Where the kernel schedules each session as a group (autogroup),
    # only the group's niceness counts, so set that too.
    os.nice(5)
    with suppress(OSError), open("/proc/self/autogroup", "w") as group:
        group.write("5")
    from profd.trace import check

    for line in sys.stdin:
        answer: dict[str, object] = {}
        try:
            answer["checked"] = check(json.loads(line))
        except ProfdError as error:
            answer["problem"] = str(error).encode(errors="replace").decode()
        answer["should_restart"] = peak_resident_bytes() > _RESTART_ABOVE_BYTES
        sys.stdout.buffer.write(msgspec.json.encode(answer) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
