"""Reads this process's flight recorder of collectives, without holding up the job.

torch's bindings keep the GIL throughout, and the recorder of NCCL's first back end asks CUDA about
each unfinished entry, which may never answer. So the C++ function is called through ctypes, on a
thread that nothing waits for. It is the one that makes a pickle: that for JSON throws on a thread's
name that is not UTF-8, which would abort the process. Stack traces are left out, as they import
dynamo, and `call_sites` stands in for them.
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

from profd.agent._process import identity, limits, threads
from profd.agent._process.errand import Errand
from profd.agent._process.pytorch import call_sites, cxx, event_queries, features, symbols
from profd.agent._process.pytorch.collectives import condense

_QUIET_S = 0.1
_DEFAULT_ENTRIES = 2000
_MAX_FINISHED_ENTRIES = 5000
_MAX_ENTRIES = 100_000
_BYTES_PER_ENTRY = 8192
_MAX_DUMP_BYTES = 4 << 20
"""Unpickling holds the GIL, for about 10 ms at this size."""
_USUAL_BACKENDS = ("gloo", "nccl2")
"""A group of "nccl" records under the second name. These also outlive a destroyed group."""
_NO_RECORDER = "this torch has no flight recorder of collectives, or it is switched off"
_TOO_LARGE = "its flight recorder of collectives is too large to read safely"


class CollectiveReader(Errand):
    def __init__(self, read_backlog: Callable[[], object]) -> None:
        super().__init__("collectives")
        self._read_backlog = read_backlog

    def request(self, request_id: object) -> None:
        if self._join(request_id):
            self._start(self._read_all)

    def _read_all(self) -> dict[str, Any]:
        result = read(_QUIET_S)
        backlog = None if result.get("moving") else self._read_backlog()
        return {**result, "backlog": backlog} if backlog else result


def read_at_exit() -> dict[str, Any]:
    """For a rank that has failed. Nothing asks CUDA, which might keep it from exiting."""
    return read(may_ask_cuda=False) if identity.rank_and_world()[0] is not None else {}


def read(quiet_s: float = 0, may_ask_cuda: bool = True) -> dict[str, Any]:
    """A `Collectives` message. With `quiet_s`, entries are read only if none comes in that time.

    A process whose collectives are moving is not hung, and its entries would be out of date.
    """
    if problem := features.problem(features.COLLECTIVES):
        return {"problem": f"its collectives are not read, as {problem}"}
    try:
        return _read(quiet_s, may_ask_cuda)
    except Exception as error:  # another version's dump must not switch the agent off
        return {"problem": f"its collectives could not be read ({type(error).__name__})"}


def _read(quiet_s: float, may_ask_cuda: bool) -> dict[str, Any]:
    torch = sys.modules["torch"]
    sizes = map(identity.env_number, ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"))
    size = next((each for each in sizes if each is not None), _DEFAULT_ENTRIES)
    # The loader also searches the libraries that this one needs, whatever the device.
    library = ctypes.CDLL(torch._C.__file__, os.RTLD_NOLOAD)
    dump = partial(_dump, library, size > _MAX_FINISHED_ENTRIES)
    dumpers = []
    if hasattr(library, name := symbols.DUMP_COLLECTIVES.name_in(library)):
        backends = _backends() if name == symbols.DUMP_BY_BACKEND else [None]
        dumpers = [partial(dump, name, backend) for backend in backends]
    with_events = None
    if may_ask_cuda and hasattr(library, name := symbols.DUMP_NCCL.names[0]):
        dumpers.append(with_events := partial(dump, name, None))
    if not (dumpers and size):
        return {"problem": _NO_RECORDER}
    if size > _MAX_ENTRIES or (limits.headroom() or 0) < size * _BYTES_PER_ENTRY:
        return {"problem": _TOO_LARGE}
    if quiet_s and _is_moving(dumpers, quiet_s):
        return {"moving": True}
    if with_events is not None and pickle.loads(with_events(False)).get("pg_status"):
        event_queries.prepare_thread(library, bool(torch.version.hip))
    elif with_events is not None:  # the job has not used it
        dumpers.remove(with_events)
    if not all(data := [dumper(True) for dumper in dumpers]):
        return {"problem": _TOO_LARGE}
    # One at a time, with the collector off: thousands of new objects could start a full collection.
    dumps: list[Any] = [threads.atomically(partial(pickle.loads, each)) for each in data]
    call_sites.add_frames(entry for dump in dumps for entry in dump.get("entries") or ())
    record = condense(dumps, _members())
    return {**record, "time": time()} if record["groups"] or record["calls"] else {}


def _is_moving(dumpers: Sequence[Callable[[bool], bytes]], seconds: float) -> bool:
    before = [dumper(False) for dumper in dumpers]
    threads.sleep(seconds)
    return before != [dumper(False) for dumper in dumpers]


def _dump(
    library: ctypes.CDLL, only_active: bool, name: str, backend: str | None, with_entries: bool
) -> bytes:
    """Empty if it is too large. Without entries, it asks CUDA nothing."""
    function = library[name]
    function.restype = cxx.String  # a dump is too long to be stored inside the string itself
    flags = map(ctypes.c_bool, (with_entries, False, only_active))
    named = [] if backend is None else [ctypes.byref(cxx.String(backend.encode()))]
    text = function(*flags, *named)
    try:
        return ctypes.string_at(text.data, text.length if text.length <= _MAX_DUMP_BYTES else 0)
    finally:
        cxx.operator_delete(library)(text.data)


def _backends() -> list[str]:
    """The recorders' names. Asking a group for its back end could free the group on this thread."""
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    configs = list(c10d._world.pg_backend_config.values()) if c10d else []
    named = {pair.rpartition(":")[2] for config in configs for pair in str(config).split(",")}
    return sorted({*named, *_USUAL_BACKENDS})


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
