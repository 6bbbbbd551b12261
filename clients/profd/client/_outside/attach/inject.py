"""Makes a process's main thread run the agent's `inject.py`, through sys.remote_exec or gdb."""

from __future__ import annotations

import json
import os
import platform
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from time import monotonic

from profd import host
from profd.agent._shared.paths import BOOT_FOLDER
from profd.client._outside.attach.symbols import CALLED_FUNCTIONS, SAFE_POINTS, Interpreter
from profd.client._outside.process_tree import HostProcess
from profd.model import Busy, ProfdError

# Not a temporary file: Python 3.14 prints an error in the job if the file has gone when it looks.
INJECTED_SCRIPT = Path(BOOT_FOLDER).resolve() / "inject.py"
_REMOTE_EXEC = "import sys; sys.remote_exec(int(sys.argv[1]), sys.argv[2])"
# This runs with the job's globals, where `exec` could be rebound. Even compiling is left to a new
# thread, to shorten the time in which an exception from a signal handler would be lost. The
# thread comes from a private copy of `_thread`, since under gevent it would be a greenlet.
_ON_A_THREAD = """\
try: (lambda imp, t: (imp.exec_builtin(t := imp.create_builtin(t.__spec__)), t)[1])(
    __import__("_imp"), __import__("_thread")
).start_new_thread(__import__("builtins").exec, ({!r}, {{}}))
except RuntimeError: pass
"""
_FINISHING_S = 10
_REPEATS = 3
_REPEAT_S = 2.0


class Injector:
    """The constructor raises if injection cannot work. Only `start` touches the process."""

    def __init__(self, process: HostProcess, interpreter: Interpreter) -> None:
        self._process = process
        self._helper: subprocess.Popen[bytes] | None = None
        self._task = b""
        self._started = 0.0
        self._repeats = 0
        self._environment: dict[str, str] = {}
        self._executable: str | None = None
        path = os.readlink(f"/proc/{process.pid}/exe").removesuffix(" (deleted)")
        # A program that only embeds Python would not take Python's arguments.
        if (interpreter.version or ()) >= (3, 14) and os.path.basename(path).startswith("python"):
            self._use_remote_exec(path)
        else:
            self._use_gdb(interpreter)

    def _use_remote_exec(self, path: str) -> None:
        """Runs the job's own interpreter, since sys.remote_exec needs exactly the same version."""
        pid, environment = self._process.pid, self._process.environment
        self._executable = f"/proc/{pid}/exe"
        # Python drops the call if it lands in a frame with no builtins, as a namedtuple's is.
        self._repeats = _REPEATS
        self._command = [path, "-SP", "-c", _REMOTE_EXEC, str(pid), str(INJECTED_SCRIPT)]
        needed = ("LD_LIBRARY_PATH", "PYTHONHOME")
        self._environment = {name: environment[name] for name in needed if name in environment}

    def _use_gdb(self, interpreter: Interpreter) -> None:
        pid = self._process.pid
        if (tracer := host.status_field(pid, "TracerPid")) not in ("", "0"):
            raise Busy(
                f"Process {pid} is being traced by process {tracer} ({host.name(int(tracer))}), "
                "and can have only one tracer. Detach that, or use --sample."
            )
        if platform.machine() != "x86_64" or "shstk" in host.status_field(
            pid, "x86_Thread_features"
        ):
            raise ProfdError(
                "Before Python 3.14, --attach needs x86-64 with no shadow stack, and process "
                f"{pid} runs otherwise. Use --sample."
            )
        if (gdb := shutil.which("gdb")) is None:
            raise ProfdError(
                f"Process {pid} runs a Python before 3.14, so --attach needs gdb, which is not on "
                "PATH. Install it (`apt install gdb`, `conda install gdb`), or use --sample."
            )
        addresses = interpreter.addresses
        if missing := {*SAFE_POINTS, *CALLED_FUNCTIONS} - addresses.keys():
            raise ProfdError(f"The Python of process {pid} lacks {min(missing)}. Use --sample.")
        task = {
            "gdb": gdb,
            "pid": pid,
            "code": _ON_A_THREAD.format(INJECTED_SCRIPT.read_bytes()),
            "safe_points": [addresses[name] for name in SAFE_POINTS],
            "called": [addresses[name] for name in CALLED_FUNCTIONS],
        }
        self._task = json.dumps(task).encode() + b"\n"
        self._command = [sys.executable, "-IS", str(Path(__file__).with_name("gdb.py"))]
        # gdb embeds a Python of its own, which these variables could break.
        self._environment = {n: v for n, v in os.environ.items() if not n.startswith("PYTHON")}

    def repeat_if_due(self) -> None:
        """A repeat that turns out to be unnecessary finds nobody listening, and does nothing."""
        if self._repeats and self._helper is None and monotonic() > self._started + _REPEAT_S:
            self._repeats -= 1
            self.start()

    def start(self) -> None:
        self._started = monotonic()
        self._helper = subprocess.Popen(
            self._command,
            executable=self._executable,
            env=self._environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )
        assert self._helper.stdin is not None
        with suppress(BrokenPipeError):
            self._helper.stdin.write(self._task)

    @property
    def has_exited(self) -> bool:
        return self._helper is not None and self._helper.poll() is not None

    def finish(self) -> str:
        """Release the process. Returns why the injection failed, if it did. Never kills gdb."""
        helper, self._helper = self._helper, None
        if helper is None:
            return ""
        try:
            output, _ = helper.communicate(timeout=_FINISHING_S)
        except subprocess.TimeoutExpired:
            return "gdb has not let go of it yet, and will as soon as that is safe"
        return output.decode(errors="replace").strip().rpartition("\n")[2]
