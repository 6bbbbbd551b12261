"""The job's side of a check: it starts `runner` in another process, and later takes its results."""

from __future__ import annotations

import ctypes
import json
import os
import posix
import sys
from contextlib import suppress
from time import monotonic

from profd.agent._checks import results, runner
from profd.agent._checks.build_key import build_key
from profd.agent._process import limits
from profd.agent._process.descriptors import Descriptor
from profd.agent._process.pytorch import features
from profd.agent._recorders.ring import build
from profd.agent._shared.paths import BOOT_FOLDER

_MAX_RESULT_BYTES = 1 << 16
_INHERITED = ("PATH", "HOME", "TMPDIR", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONHOME")
"""The rest could make it one of the job's ranks, or write to the job's logs."""
_ENVIRONMENT = {
    "PROFD_DISABLE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "MALLOC_PERTURB_": "165",  # so that a use of freed memory shows
}


class BuildCheck:
    """Made on the thread that imports torch, where it reads only the results that are on disk."""

    def __init__(self, wanted: list[str], subject: str) -> None:
        """`wanted` has the features to try, and `subject` names the torch or Python that is new."""
        self.is_running = True
        self.waiting_for = f"profd is checking what works on {subject}"
        self._wanted, self._subject = wanted, subject
        self._output: Descriptor | None = None
        self._deadline = 0.0
        self._adopted = 0
        self._key = build_key()
        self._switch_off_native(self.waiting_for)
        self._use(results.read(results.folders(), self._key))

    def tick(self) -> None:
        """On the link thread. A forked child goes on with the check that its parent began."""
        try:
            if self.is_running and self._output is None:
                self._start()
            elif self.is_running:
                self._poll()
        except OSError as error:
            self._give_up(error.strerror or str(error))
        self._reap()

    def _start(self) -> None:
        if obstacle := _obstacle():
            raise OSError(obstacle)
        request = {
            "path": [os.path.abspath(each) for each in sys.path if isinstance(each, str)],
            "folders": results.folders(),
            "key": self._key,
            "features": self._wanted,
        }
        script = os.path.join(BOOT_FOLDER, "check_build.py")
        command = [sys.executable, "-B", script, json.dumps(request)]
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        variables = [f"{name}={value}" for name, value in {**inherited, **_ENVIRONMENT}.items()]
        self._deadline = monotonic() + runner.MAX_SECONDS + runner.TRIAL_SECONDS
        self._output = Descriptor.in_memory("profd-check")
        spawn = ctypes.CDLL(build.LIBRARY).spawn_orphan
        if (pid := spawn(_strings(command), _strings(variables), self._output.fileno())) < 0:
            raise OSError(f"no process could be started: {os.strerror(-pid)}")
        self._adopted = pid

    def _poll(self) -> None:
        assert self._output is not None
        self._use(results.parse(posix.pread(self._output.fileno(), _MAX_RESULT_BYTES, 0)))
        if self.is_running and monotonic() > self._deadline:
            raise OSError("the check gave no answer")

    def _use(self, found: results.Results | None) -> None:
        if found is None:
            return
        if obstacle := found.get(runner.OBSTACLE):
            self._give_up(obstacle)
            return
        failures = {each: found.get(each, "it was not tried") for each in self._wanted}
        features.problems = {
            feature: f"profd's check on {self._subject} failed ({failure})"
            for feature, failure in failures.items()
            if failure
        }
        self._end()

    def _give_up(self, obstacle: str) -> None:
        self._switch_off_native(f"profd could not check {self._subject} ({obstacle})")
        self._end()

    def _switch_off_native(self, why: str) -> None:
        features.problems = {each: why for each in self._wanted if each in features.NATIVE}

    def _end(self) -> None:
        self.is_running = False
        if self._output is not None:
            self._output.close()

    def _reap(self) -> None:
        """A job that is its container's first process adopts every orphan, and so this one."""
        pid, self._adopted = self._adopted, 0
        with suppress(ChildProcessError):
            if pid and not posix.waitpid(pid, os.WNOHANG)[0]:
                self._adopted = pid


def _obstacle() -> str:
    """Why no check can be started; empty if one can."""
    if problem := build.problem():
        return problem
    # In a frozen or embedded program, that executable would run the job a second time.
    if hasattr(sys, "frozen") or not os.path.basename(sys.executable or "").startswith("python"):
        return "the job's executable is not a Python interpreter"
    if limits.free_bytes() < runner.MAX_BYTES:
        return "the job is too close to its memory limit"
    return ""


def _strings(texts: list[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * (len(texts) + 1))(*map(os.fsencode, texts))
