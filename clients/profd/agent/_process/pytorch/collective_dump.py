"""Reads this process's flight recorder of collectives, without holding up the job.

torch's bindings keep the GIL throughout, and NCCL's recorder asks CUDA about each unfinished
entry, which may never answer. So the C++ function is called through ctypes, on a thread that
nothing waits for. It is the one that makes a pickle: that for JSON throws on a thread's name that
is not UTF-8, which would abort the process. Stack traces are left out, as they import dynamo.
"""

from __future__ import annotations

import ctypes
import os
import pickle  # torch has imported it
import sys
from collections.abc import Callable, Sequence
from functools import partial
from time import time
from typing import Any

from profd.agent._process import guard, identity, limits, threads
from profd.agent._process.pytorch import symbols
from profd.agent._process.pytorch.collectives import condense
from profd.agent._process.pytorch.symbols import Symbol

_QUIET_S = 0.1
_DEFAULT_ENTRIES = 2000
_MAX_FINISHED_ENTRIES = 5000
_MAX_ENTRIES = 100_000
_BYTES_PER_ENTRY = 8192
_MAX_DUMP_BYTES = 4 << 20
"""Unpickling holds the GIL, for about 10 ms at this size."""
_NO_RECORDER = "this torch has no flight recorder of collectives, or it is switched off"
_TOO_LARGE = "its flight recorder of collectives is too large to read safely"


class _String(ctypes.Structure):
    """A std::string of libstdc++. A dump is too long to be stored inside it."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("length", ctypes.c_size_t),
        ("spare", ctypes.c_size_t * 2),
    )


class CollectiveReader:
    """The link thread asks it for a reading, and fetches that on a later tick."""

    def __init__(self) -> None:
        self.requests: list[object] = []
        """The ids of the requests that wait for the reading."""
        self._reading = threads.allocate_lock()
        self._result: dict[str, Any] = {}

    def request(self, request_id: object) -> None:
        self.requests = [*self.requests[-16:], request_id]
        if self._reading.acquire(blocking=False):
            try:
                guard.spawn(partial(guard.run_untraced, self._read))
            except RuntimeError:
                self._result = {"problem": "its agent could not start a thread"}
                self._reading.release()

    def answers(self) -> list[dict[str, Any]]:
        if not self.requests or self._reading.locked():
            return []
        requests, self.requests = self.requests, []
        return [{"request_id": each, "collectives": self._result} for each in requests]

    def on_exit(self) -> None:
        """torch's static objects must not be destroyed under a reading."""
        self._reading.acquire(timeout=1)

    def _read(self) -> None:
        try:
            self._result = read((symbols.DUMP_COLLECTIVES, symbols.DUMP_NCCL), _QUIET_S)
        finally:
            self._reading.release()


def read_at_exit() -> dict[str, Any]:
    """For a rank that has failed. NCCL's are left out: CUDA might keep it from exiting."""
    return read([symbols.DUMP_COLLECTIVES]) if identity.rank_and_world()[0] is not None else {}


def read(recorders: Sequence[Symbol], quiet_s: float = 0) -> dict[str, Any]:
    """A `Collectives` message. With `quiet_s`, entries are read only if none comes in that time.

    A process whose collectives are moving is not hung, and might be capturing a CUDA graph, which
    a question about an event from another thread would spoil.
    """
    try:
        return _read(recorders, quiet_s)
    except Exception as error:  # another version's dump must not switch the agent off
        return {"problem": f"its collectives could not be read ({type(error).__name__})"}


def _read(recorders: Sequence[Symbol], quiet_s: float) -> dict[str, Any]:
    torch = sys.modules["torch"]
    sizes = map(identity.env_number, ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"))
    size = next((each for each in sizes if each is not None), _DEFAULT_ENTRIES)
    # The loader also searches the libraries that this one needs, whatever the device.
    library = ctypes.CDLL(torch._C.__file__, os.RTLD_NOLOAD)
    found = (symbol for symbol in recorders if hasattr(library, symbol.names[0]))
    dumpers = [partial(_dump, library, symbol, size > _MAX_FINISHED_ENTRIES) for symbol in found]
    if not (dumpers and size and symbols.is_tested(torch.__version__)):
        return {"problem": _NO_RECORDER}
    if size > _MAX_ENTRIES or (limits.headroom() or 0) < size * _BYTES_PER_ENTRY:
        return {"problem": _TOO_LARGE}
    if quiet_s and _is_moving(dumpers, quiet_s):
        return {"moving": True}
    if not all(data := [dumper(True) for dumper in dumpers]):
        return {"problem": _TOO_LARGE}
    # With the collector off, as thousands of new objects could start a full collection.
    dumps: list[Any] = threads.atomically(partial(list, map(pickle.loads, data)))
    record = condense(dumps, _members())
    return {**record, "time": time()} if record["groups"] or record["calls"] else {}


def _is_moving(dumpers: Sequence[Callable[[bool], bytes]], seconds: float) -> bool:
    before = [dumper(False) for dumper in dumpers]
    threads.sleep(seconds)
    return before != [dumper(False) for dumper in dumpers]


def _dump(library: ctypes.CDLL, symbol: Symbol, only_active: bool, with_entries: bool) -> bytes:
    """Empty if it is too large."""
    [name], process = symbols.DELETE.names, ctypes.CDLL(None)
    # The process's own operator delete, if something has replaced it.
    function, delete = (
        library[symbol.names[0]],
        (process if hasattr(process, name) else library)[name],
    )
    function.restype, function.argtypes = _String, (ctypes.c_bool,) * 3
    delete.restype, delete.argtypes = None, (ctypes.c_void_p,)
    text = function(with_entries, False, only_active)
    try:
        return ctypes.string_at(text.data, text.length * (text.length <= _MAX_DUMP_BYTES))
    finally:
        delete(text.data)


def _members() -> dict[str, list[int]]:
    """Each group's ranks. gloo leaves them out of its dump."""
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None:
        return {}
    names, groups = dict(c10d._world.pg_names), dict(c10d._world.pg_group_ranks)
    return {
        str(names[group]): sorted(ranks, key=ranks.__getitem__)
        for group, ranks in groups.items()
        if group in names
    }
