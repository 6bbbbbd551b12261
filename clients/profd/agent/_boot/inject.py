"""The code that an attach runs in a job. Python 3.14 runs it between the main thread's bytecodes.

That may be inside an import, a hook or a compiled frame, and what a signal handler raises in here
is lost to the job. So it only starts a thread, and must stay quick to compile.

It gets no arguments, not even its own path, so the thread asks profctl for the rest. If that has
given up or was killed, nobody answers, and the job stays as it was.
"""

import _imp
import _thread
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


_OLD_TORCH = ("2.6.", "2.7.", "2.8.", "2.9.", "2.10", "2.11", "2.12")


def connect(*_: object) -> None:
    try:
        import _socket
        import os

        link = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        try:
            link.settimeout(30)
            link.connect(f"\0profd-attach-{os.stat('/proc/self/ns/pid').st_ino}-{os.getpid()}")
            # Anyone can listen on an abstract name.
            peer = memoryview(link.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12))
            if peer.cast("I")[1] == os.geteuid():
                path, directory = os.fsdecode(link.recv(16384)).split("\0")
                names: dict[str, Any] = {"__file__": path}
                with open(path, "rb") as file:
                    exec(compile(file.read(), path, "exec"), names)
                link.send(names["enter"](directory), _socket.MSG_NOSIGNAL)
        finally:
            link.close()
    except BaseException:
        pass


def connect_untraced() -> None:
    # Like `guard.run_untraced`, which cannot be imported yet.
    sys.settrace(connect)
    (lambda: None)()
    sys.settrace(None)


def real_threads() -> "Any":
    """Like `_process/threads.py`: under gevent or eventlet, `_thread` starts greenlets."""
    if isinstance(_thread.start_new_thread, type(sys.exit)):
        return _thread
    copy = _imp.create_builtin(_thread.__spec__)
    _imp.exec_builtin(copy)
    return copy


try:
    old_torch = getattr(sys.modules.get("torch"), "__version__", "")[:4] in _OLD_TORCH
    threads = real_threads()
    jobs_size = threads.stack_size(8 << 20)  # the job's own may be too small for an import
    try:
        threads.start_new_thread(connect_untraced if old_torch else connect, ())
    finally:
        threads.stack_size(jobs_size)
except RuntimeError:  # the job is exiting, or may have no more threads
    pass
