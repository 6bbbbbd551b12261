"""The child of `reading.py`. It reads the files that stdin lists, and prints a line for each.

No pickle may name a class or a function, so none can run code. But a few bytes of one can still ask
for gigabytes, or for a hash that never ends. The kernel's limits on this process stop those.
"""

from __future__ import annotations

import gc
import json
import pickle
import resource
import signal
import sys
from functools import lru_cache
from io import BufferedReader, FileIO
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from profd.agent._process.pytorch import collectives, snapshots
from profd.agent._shared import installed
from profd.model import _text
from profd.model._secrets import mask_json

DUMP, SNAPSHOT = "dump", "snapshot"
MAX_FILE_BYTES = {DUMP: 64 << 20, SNAPSHOT: 512 << 20}
_MAX_MEMORY_BYTES = {DUMP: 1 << 30, SNAPSHOT: 8 << 30}
_CPU_S, _CPU_S_PER_BYTE = 1.0, {DUMP: 1.5e-7, SNAPSHOT: 5e-7}
_PICKLE = b"\x80"


class _Refused(Exception):
    pass


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise _Refused(
            f"it would run {module[:50]}.{name[:50]}, and such a file holds only plain values"
        )


@lru_cache(maxsize=256)
def _parse_ranks(text: str) -> list[int]:
    return msgspec.json.decode(text, type=list[int])


def _read(kind: str, path: Path) -> Any:
    if (size := path.stat().st_size) > MAX_FILE_BYTES[kind]:
        raise _Refused(f"it is larger than {MAX_FILE_BYTES[kind] >> 20} MB, which is the limit")
    signal.setitimer(signal.ITIMER_PROF, _CPU_S + size * _CPU_S_PER_BYTE[kind])
    with BufferedReader(FileIO(path), 1 << 20) as file:
        is_pickle = file.peek(1).startswith(_PICKLE)
        content = _PlainUnpickler(file).load() if is_pickle else json.load(file)
    return _condense_dump(content) if kind == DUMP else _condense_snapshot(content)


def _condense_snapshot(content: Any) -> Any:
    if not isinstance(content, list) and not (isinstance(content, dict) and "segments" in content):
        raise _Refused("it is not a snapshot from torch.cuda.memory")
    return snapshots.condense(content)


def _condense_dump(dump: Any) -> Any:
    if not isinstance(dump, dict) or dump.keys().isdisjoint(("entries", "pg_status")):
        raise _Refused("it is not a dump of torch's flight recorder")
    groups = (dump.get("pg_config") or {}).items()
    members = {name: _parse_ranks(str(group["ranks"])) for name, group in groups}
    return collectives.condense([dump], {name: ranks for name, ranks in members.items() if ranks})


def _lack_of_memory(kind: str) -> str:
    """Names the tightest limit, which may be the user's own."""
    limits = [(_MAX_MEMORY_BYTES[kind], "is the limit")]
    for flag, which in (("-v", resource.RLIMIT_AS), ("-d", resource.RLIMIT_DATA)):
        if 0 <= (soft := resource.getrlimit(which)[0]) < _MAX_MEMORY_BYTES[kind]:
            limits.append((soft, f"is what `ulimit {flag}` allows"))
    limit, origin = min(limits)
    return f"it needs over {_text.size(limit)} of memory, which {origin}"


def _answer(kind: str, path: Path) -> bytes:
    try:
        return mask_json(msgspec.json.encode(_read(kind, path)))
    except _Refused as refusal:
        problem = str(refusal)
    except OSError as error:
        problem = f"it cannot be read ({error.strerror})"
    except MemoryError:
        problem = _lack_of_memory(kind)
    except Exception:  # the file may hold anything, in any place
        problem = "it is cut short or damaged"
    return json.dumps({"problem": problem}).encode()


def main() -> None:
    kind, paths = json.load(sys.stdin)
    gc.disable()
    installed.read_from_disk()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = _MAX_MEMORY_BYTES[kind] if soft < 0 else min(soft, _MAX_MEMORY_BYTES[kind])
    resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    for path in paths:
        sys.stdout.buffer.write(_answer(kind, Path(path)) + b"\n")
        sys.stdout.buffer.flush()
