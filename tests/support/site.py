"""A private socket directory and store, with the real jobs and commands that use them."""

import gzip
import json
import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import profd.agent
from profd.client import Client, Options
from profd.client._environment import with_agent
from profd.config import daemon_is_up, load_settings
from profd.model import State
from profd.trace import load

ROOT = Path(__file__).parents[2]
JOBS = ROOT / "tests/jobs"
AGENT_FILES = os.path.dirname(profd.agent.__file__).rpartition("-packages/")[2] + os.sep
"""How the path of an agent's file begins in a trace, whatever the checkout is called."""
PROFCTL = [sys.executable, "-m", "profd.cli"]
PATIENCE_S = 120
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def eventually(condition, timeout=PATIENCE_S):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def build_guard(folder):
    """The environment for a job in which a use of freed profiler memory crashes at once."""
    source, library = ROOT / "tests/support/guard_allocator.cpp", folder / "guard.so"
    subprocess.run(["g++", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    return {"LD_PRELOAD": str(library)}


def job_environment():
    return {k: v for k, v in os.environ.items() if not k.startswith("PROFD_")} | ONE_THREAD


def new_process(command, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, start_new_session=True, **pipes, **options)


class Job:
    """A program from tests/jobs. It reads commands on stdin, and ends when that does."""

    def __init__(self, command, env, spawn=new_process, **options):
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = spawn(command, env=env, stderr=self._stderr, **options)
        self.pid = self.process.pid
        self._lines = queue.Queue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self._lines.put(line.rstrip("\n"))
        self._lines.put(None)

    @property
    def stderr(self):
        return os.pread(self._stderr.fileno(), 1 << 20, 0).decode(errors="replace")

    def expect(self, word, timeout=PATIENCE_S):
        """The value on the next line that starts with this word."""
        while (line := self._lines.get(timeout=timeout)) is not None:
            first, _, rest = line.partition(" ")
            if first == word:
                return json.loads(rest or "null")
        raise AssertionError(f"status {self.process.wait()} before {word!r}:\n{self.stderr}")

    def remaining_lines(self, timeout=PATIENCE_S):
        """What it prints until every process that shares its stdout has ended."""
        return list(iter(lambda: self._lines.get(timeout=timeout), None))

    def tell(self, command):
        self.process.stdin.write(command + "\n")
        self.process.stdin.flush()

    def ask(self, command):
        self.tell(command)
        return self.expect(command.split()[0])

    def wait(self, status=0):
        """Assert that it ends with this status, and has printed no error."""
        ending = (self.process.wait(PATIENCE_S), self.stderr)
        assert ending == (status, ""), "status {}, stderr:\n{}".format(*ending)

    def finish(self, status=0):
        self.process.stdin.close()
        self.wait(status)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.wait()
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        self._stderr.close()


class Site:
    recorder = "auto"
    """For the captures that name none. The `recorders` marker sets it."""
    fork_server = None
    """Set by `--fork-jobs`."""

    def __init__(self, **env):
        self.root = Path(tempfile.mkdtemp(prefix="profd-test-"))  # short, for the socket's sake
        (self.root / "config.toml").touch()
        self.env = job_environment()
        self.env.update(
            PROFD_DIR=str(self.root / "run"),
            PROFD_STORE=str(self.root / "store"),
            PROFD_CONFIG=str(self.root / "config.toml"),
            **env,
        )
        self.jobs = []
        self._client = None

    @property
    def settings(self):
        names = ("config", "dir", "store", "store_limit")
        return load_settings(**{name: self.env.get(f"PROFD_{name.upper()}") for name in names})

    @property
    def client(self):
        if self._client is None:
            self._client = Client(self.settings)
        return self._client

    def start(self, command, agent=True, env=(), **options):
        environment = {**self.env, **dict(env)}
        job = Job(command, with_agent(environment) if agent else environment, **options)
        self.jobs.append(job)
        return job

    def job(self, program, *args, ready=True, fresh=False, agent=True, env=(), **options):
        """Start `module.function` of tests/jobs, and wait until it is under way.

        A `fresh` job is always a new interpreter, whose agent starts before torch.
        """
        module, function = program.split(".")
        server = self.fork_server
        if server and agent and not fresh and server.suits({**self.env, **dict(env)}):
            options["spawn"] = server.fork
        command = [sys.executable, JOBS / f"{module}.py", function, *args]
        job = self.start(command, agent=agent, env=env, **options)
        if "spawn" in options:
            if self._client is not None:  # a fresh job's agent connects while torch is loading
                eventually(lambda: job.pid in [each.pid for each in self._client.processes()])
            job.process.release()
        if ready:
            job.expect("ready")
        return job

    def ranks(self, program, *args, count=2, **options):
        """One job for each rank, meeting over gloo."""
        meeting = tempfile.mktemp(dir=self.root)
        env = {"WORLD_SIZE": str(count), "MEETING": meeting, **options.pop("env", {})}
        ready = options.pop("ready", True)
        jobs = [
            self.job(program, *args, ready=False, env={**env, "RANK": str(rank)}, **options)
            for rank in range(count)
        ]
        for job in jobs if ready else ():
            job.expect("ready")
        return jobs

    def profctl(self, *args, status=0, env=(), **options):
        if args[:1] == ("trigger",) and self.recorder != "auto":
            args = ("trigger", "--recorder", self.recorder, *args[1:])
        done = subprocess.run(
            [*PROFCTL, *map(str, args)],
            env={**self.env, **dict(env)},
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
            **{"cwd": self.root, **options},
        )
        assert "Traceback" not in done.stderr, done.stderr
        assert "profd failed to work out" not in done.stdout + done.stderr, done.stdout
        assert status in (done.returncode, None), done.stdout + done.stderr
        return done

    def json(self, *args, **options):
        return json.loads(self.profctl(*args, "--json", **options).stdout)

    def trigger(self, job, until=None, **options):
        """Arm a capture. With `until`, return once it has reached that state."""
        options.setdefault("recorder", self.recorder)
        capture = self.client.trigger(getattr(job, "pid", job), Options(**options))
        return self.reach(capture, until) if until else capture

    def reach(self, capture, state, steps=0):
        order = list(State)
        for seen in self.client.watch(capture.id):
            if order.index(seen.state) >= order.index(state) and seen.targets[0].steps >= steps:
                assert seen.state is state, seen
                return seen
        raise AssertionError(f"never {state}: {seen}")

    def capture(self, job, state=State.COMPLETE, **options):
        return self.result(self.trigger(job, **options), state)

    def result(self, capture, state=State.COMPLETE):
        capture = self.client.wait(capture.id)
        assert capture.state is state, capture.targets
        return capture

    def trace(self, capture):
        return load(self.settings.store / capture.id)

    def export(self, capture):
        path = self.root / f"{capture.id}.json"
        self.profctl("export", self.settings.store / capture.id, "-o", path)
        return path

    def spans(self, capture):
        return spans_of(self.export(capture))

    def counts(self, capture):
        """Calls of each operator and scope."""
        calls = Counter()
        for op in self.client.summary(capture.id).ops:
            calls[op.name] += op.calls
        return calls

    def kill_daemon(self):
        pid = self.client.info().pid
        self._forget_client()
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: not daemon_is_up(self.settings))

    def stop_daemon(self):
        self._forget_client()
        self.profctl("daemon", "stop")

    def _forget_client(self):
        if self._client is not None:
            self._client.close()
            self._client = None

    def close(self):
        for job in self.jobs:
            job.kill()
        self._forget_client()
        log = ""
        with suppress(Exception):
            log = self.settings.log.read_text()
            with Client(self.settings, start=False) as client:
                client.shutdown()
        summaries = b"".join(
            path.read_bytes() for path in self.root.glob("store/*/summary.json") if path.is_file()
        )
        shutil.rmtree(self.root, ignore_errors=True)
        assert "Traceback" not in log, log
        assert not re.findall(b'profd failed to work out [^"]*', summaries)


def spans_of(path):
    """The complete events of a Chrome trace, which must be strict JSON, in order of their start."""
    data = Path(path).read_bytes()
    text = (gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data).decode()
    events = json.loads(text, parse_constant=lambda word: 1 / 0)["traceEvents"]
    return sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], -e["dur"]))


def named(spans, name):
    return [span for span in spans if span["name"] == name]


def step_numbers(spans):
    return [int(s["name"][13:]) for s in spans if s["name"].startswith("ProfilerStep#")]


def inside(inner, outer):
    end, outer_end = inner["ts"] + inner["dur"], outer["ts"] + outer["dur"]
    return outer["ts"] - 0.01 <= inner["ts"] and end <= outer_end + 0.01
