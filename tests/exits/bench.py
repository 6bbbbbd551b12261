"""Runs one ending, or one job that forks in C."""

import queue
import re
import subprocess
import sys
import threading
from contextlib import suppress
from itertools import cycle, product
from typing import NamedTuple

from profd.client import Options
from profd.model import Busy, NoAgent
from tests.support.site import JOBS, ROOT, eventually

HANG_S = 20


class Ending(NamedTuple):
    status: object
    stdout: list[str]
    stderr: str


class Bench:
    def __init__(self, site, device="cpu"):
        self._site = site
        library = site.root / "endings.so"
        source = ROOT / "tests/support/endings.cpp"
        subprocess.run(["g++", "-shared", "-fPIC", "-pthread", source, "-o", library], check=True)
        self.env = {"PROFD_TEST_LIBRARY": str(library), "PROFD_TEST_DEVICE": device}
        self.env["PROFD_TEST_TMPDIR"] = str(site.root)
        self._references = {}
        site.client.info()

    def reference(self, kind):
        """How it ends with no agent."""
        if kind not in self._references:
            job = self.start("ends", *kind, PROFD_DISABLE="1")
            job.expect("ready")
            job.tell("none 0")
            self._references[kind] = self._ending(job)[0]
        return self._references[kind]

    def trial(self, kind, moment):
        """How it ends in a capture, and the phase that the capture was really in."""
        job = self.start("ends", *kind)
        self._trigger(job.expect("ready"), moment.options())
        job.tell(f"{moment.phase} {moment.delay_s}")
        return self._ending(job)

    def c_forks(self, count, seed, patience_s=20):
        """How many children had each status, while captures on both recorders come and go."""
        job, over = self.start("forks", str(count), str(seed), str(patience_s)), threading.Event()
        pid = job.expect("ready")

        def capture():
            for recorder, stacks in cycle(product(("ring", "kineto"), (False, True))):
                options = Options(recorder=recorder, active_iters=12, stacks=stacks)
                if (started := self._trigger(pid, options, over)) is True:
                    return
                self._site.client.wait(started.id)

        thread = threading.Thread(target=capture)
        thread.start()
        try:
            job.tell("go")
            statuses = job.expect("children", HANG_S + count * 5)
        finally:
            over.set()
            thread.join()
        job.wait()
        return statuses

    def start(self, *arguments, **env):
        site, command = self._site, [sys.executable, JOBS / "endings.py", *arguments]
        if site.fork_server is None:
            return site.start(command, env=self.env | env)
        job = site.start(command, env=self.env | env, spawn=site.fork_server.fork)
        job.process.release()
        return job

    def _trigger(self, pid, options, over=None):
        def attempt():
            with suppress(NoAgent, Busy):
                return (over and over.is_set()) or self._site.client.trigger(pid, options)

        return eventually(attempt, HANG_S)

    def _ending(self, job):
        try:
            phase, lines = job.expect("phase", HANG_S), job.remaining_lines(HANG_S)
            status = job.process.wait(HANG_S)
        except (queue.Empty, subprocess.TimeoutExpired):
            phase, lines, status = "unknown", [], "hung"
        except AssertionError:
            phase, lines, status = "unknown", [], f"{job.process.wait()}, too early"
        stderr = re.sub(r"0x[0-9a-f]+", "ADDRESS", job.stderr)
        job.kill()
        self._site.jobs.remove(job)
        return Ending(status, lines, stderr), phase
