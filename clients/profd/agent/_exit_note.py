"""Leaves a note on how Python ended, in a file that the daemon holds open too.

No message would do: a forked child exits at once, and the link thread may be asleep. No hook is
installed for exceptions, so the job reports its errors exactly as it would without us.
"""

from __future__ import annotations

import posix
import resource
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import time
from types import FrameType
from typing import Any, NoReturn

from profd.agent._link.link import encode
from profd.agent._process import crash_stacks, exceptions, guard, import_hooks, stacks, threads
from profd.agent._process.descriptors import Descriptor
from profd.agent._process.pytorch import allocator
from profd.agent._shared.exit_file import SLOTS_AT
from profd.agent._shared.protocol import DEVICE_OOM, MAX_LINE, NO_STATUS_YET, STATUS_AT
from profd.agent._steps import gauges
from profd.agent._steps.history import History

_STATUS_BYTES = 8
"""An int, and room for the zero that `fmemopen` puts after what was written."""
_READ_WRITE, _SHARED = 3, 1


class ExitNote:
    """The file holds an `ExitNote`, the run log's end, `exit_file`'s slots, and the status."""

    def __init__(self, history: History) -> None:
        self.file: Descriptor | None = None
        self.read_collectives: Callable[[], dict[str, Any]] = dict
        self.read_run_log: Callable[[], Iterable[dict[str, Any]]] = tuple
        self.before_exit: Callable[[], dict[str, Any]] = dict
        """Runs last in a process that has taken steps. It gives more of the note's fields."""
        self._history = history
        self._fields: dict[str, Any] = {}
        self._is_written = False

    def open(self) -> Descriptor | None:
        """On the link thread, for each daemon that it connects to."""
        # Past `ulimit -f`, a write raises a signal.
        has_room = not 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < 2 * MAX_LINE
        if has_room and not (self.file and self.file.intact):
            with suppress(OSError):
                self.file = Descriptor.in_memory("profd-exit-note")
                posix.ftruncate(self.file.fileno(), STATUS_AT)
                crash_stacks.write_to(self.file)
        return self.file

    def close(self) -> None:
        crash_stacks.write_to(None)
        if self.file is not None:
            self.file.close()

    def on_exit_call(self, status: object, caller: FrameType | None) -> None:
        """`sys.exit` has been called. The job may still catch that, and go on."""
        if threads.get_ident() == threads.main_ident() and not self._fields.get("exited"):
            code = status & 0xFF if isinstance(status, int) else int(status is not None)
            handled = sys.exc_info()[1] if code else None
            place = [(frame, frame.f_lineno) for frame in stacks.walk_frames(caller)][::-1]
            fields: dict[str, Any] = {"frames": exceptions.frames(place)}
            if type(status) is str:
                fields["exception"] = f"SystemExit: {exceptions.shortened(status.strip())}"
            self._begin(code, fields if handled is None else exceptions.describe(handled))

    def on_uncaught(self, error: BaseException) -> None:
        self._begin(1, exceptions.describe(error))

    def write_if_waiting_to_exit(self) -> None:
        """On the link thread. Python joins the job's threads before it runs an exit handler."""
        is_ending = getattr(sys.modules.get("threading"), "_SHUTTING_DOWN", False)
        if is_ending and not self._is_written and (error := _uncaught()) is not None:
            self.on_uncaught(error)
            self._write()

    def on_python_exit(self) -> None:
        """At a normal exit of the interpreter, or at the end of a multiprocessing child."""
        if self._fields.get("exited"):  # a spawned child ends in both ways
            return
        if not self._is_written and (error := _uncaught()) is not None:
            self.on_uncaught(error)
        if self._fields.get("step") != self._history.count:  # a `sys.exit` that was caught
            self._begin(0, {})
        self._fields["exited"] = True
        self._write()
        ran_out = any(words in self._fields.get("exception", "") for words in DEVICE_OOM)
        # A launcher repeats its child's error, and asking its allocator would start CUDA's driver.
        if ran_out and self.file is not None and allocator.ALLOCATOR.is_in_use():
            allocator.read()  # this thread has just had its lock
            self._history.memory.add(self._history.count, gauges.read_all())
            self._fields["curve"] = self._history.memory.columns()
            self._write()
        if self._fields["status"] and self.file is not None:
            self._fields["collectives"] = self.read_collectives()
            self._write()
        if self._history.count:
            self._fields.update(self.before_exit())
            self._write(self.read_run_log())

    def write_status(self, status: bytes) -> None:
        if self.file is not None:
            with suppress(OSError):
                posix.pwrite(self.file.fileno(), status.ljust(_STATUS_BYTES, b"\0"), STATUS_AT)

    def await_status(self) -> None:
        """Have libc note the status: Python shows a raised `SystemExit` to no exit handler.

        `exit` passes it to `putw`, and flushes that stream last, so a crash until then leaves none.
        The stream is on a mapping, since the job may still close our descriptor and reuse it.
        """
        with suppress(OSError, ImportError, AttributeError):  # only glibc has `on_exit`
            if self.file is None:
                return
            from ctypes import CDLL, c_long, c_size_t, c_void_p

            libc, size = CDLL(None), c_size_t(_STATUS_BYTES)
            register, put = libc.on_exit, libc.putw
            libc.mmap.restype = libc.fmemopen.restype = c_void_p
            file = self.file.fileno()
            address = libc.mmap(None, size, _READ_WRITE, _SHARED, file, c_long(STATUS_AT))
            if address != c_void_p(-1).value:
                posix.pwrite(file, NO_STATUS_YET.ljust(_STATUS_BYTES, b"\0"), STATUS_AT)
                if stream := libc.fmemopen(c_void_p(address), size, b"r+"):
                    register(put, c_void_p(stream))

    def _begin(self, status: int, fields: dict[str, Any]) -> None:
        self._fields = {"time": time(), "step": self._history.count, "status": status, **fields}

    def _write(self, pages: Iterable[dict[str, Any]] = ()) -> None:
        self._is_written = True
        if self.file is not None and len(data := encode(self._fields)) <= SLOTS_AT:
            for page in pages:
                if len(data) + len(line := encode({"run_log": page})) > SLOTS_AT:
                    break
                data += line
            with suppress(OSError):
                posix.pwrite(self.file.fileno(), data, 0)


class _Exit:
    """Stands in for `sys.exit`. It is no function, which a class's attribute would bind."""

    def __init__(self, current: Callable[[], ExitNote]) -> None:
        self._note = guard.shield(lambda status, caller: current().on_exit_call(status, caller))
        self.__wrapped__ = sys.exit
        self.__module__, self.__doc__ = "sys", sys.exit.__doc__
        self.__name__ = self.__qualname__ = "exit"

    @guard.opaque
    def __call__(self, *status: Any) -> NoReturn:
        try:
            self._note(status[0] if status else None, sys._getframe().f_back)
            self.__wrapped__(*status)
        except BaseException as error:
            guard.drop_own_frame(error)
            raise

    def __reduce__(self) -> str:
        return "exit"


def install(current: Callable[[], ExitNote]) -> None:
    """Watch the two ways of ending that leave nothing for an exit handler to read.

    Hydra, torch.multiprocessing and many scripts print an exception, and then call `sys.exit`.
    """
    sys.exit = _Exit(current)
    import_hooks.when_imported(
        "multiprocessing.process", guard.shield(lambda: _hook_child(current))
    )


def _hook_child(current: Callable[[], ExitNote]) -> None:
    """A multiprocessing child catches its own exception, and a forked one runs no exit handler.

    It reads its `name` while it handles the exception, and flushes its streams as it ends.
    """
    process: Any = sys.modules["multiprocessing.process"].BaseProcess
    name = vars(process)["name"]

    @guard.shield
    def on_name(caller: FrameType) -> None:
        if caller.f_code.co_name == "_bootstrap" and (error := sys.exc_info()[1]) is not None:
            current().on_uncaught(error)

    @guard.uncompiled
    def get_name(self: object) -> Any:
        if (caller := sys._getframe().f_back) is not None:
            on_name(caller)
        return name.fget(self)

    process.name = property(get_name, name.fset)
    import_hooks.when_imported("multiprocessing.util", guard.shield(lambda: _hook_end(current)))


def _hook_end(current: Callable[[], ExitNote]) -> None:
    util: Any = sys.modules["multiprocessing.util"]
    flush = util._flush_std_streams

    @guard.shield
    def on_end(caller: FrameType) -> None:
        current().on_python_exit()
        if type(status := caller.f_locals.get("exitcode")) is int:
            current().write_status((status & 0xFF).to_bytes(4, sys.byteorder))

    @guard.uncompiled
    def _flush_std_streams() -> None:
        flush()
        if (caller := sys._getframe().f_back) and caller.f_code.co_name == "_bootstrap":
            on_end(caller)

    util._flush_std_streams = _flush_std_streams


def _uncaught() -> BaseException | None:
    """Debuggers, notebooks and test runners set `sys.last_value` for errors that they caught."""
    error = getattr(sys, "last_value", None)
    traceback = error.__traceback__ if isinstance(error, BaseException) else None
    return error if traceback and traceback.tb_frame.f_code.co_name in stacks.TOP_LEVEL else None
