"""The checker's child: a capture's folder comes on stdin, and what it holds goes to stdout."""

import os
import sys

import msgspec


def main() -> None:
    os.nice(5)  # the job comes first
    from profd.trace import check

    if folder := os.fsdecode(sys.stdin.buffer.read()):
        sys.stdout.buffer.write(msgspec.json.encode(check(folder)))


if __name__ == "__main__":
    main()
