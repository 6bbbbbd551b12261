"""History: how soon a change is found, how often one is made up, and what it all costs.

`python -m benchmarks.bench_history PART...` runs only some of: generated, stored, real, ranks.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from math import inf
from pathlib import Path
from statistics import median

import psutil
from msgspec.structs import replace

from benchmarks.bench_compare import neighbour
from benchmarks.rows import Row
from profd.client import Client
from profd.config import load_settings
from profd.daemon._store import run_file
from profd.daemon._store.runs import RunStore
from profd.model import Gauge, Run
from tests.support import histories
from tests.support.histories import START, adding, changes_in, series

JOB = Path(__file__).with_name("history_job.py")
MACHINES = {
    "quiet": {},
    "drifting": {"jitter": 0.08, "wander": 0.1, "jumps_s": 300},
    "busy": {"jitter": 0.05, "wander": 0.05, "busy_s": 200},
}
LINES = {
    "a new line": (histories.AUDIT, histories.PYTHON),
    "a line of 10%": (histories.PREPARE, histories.PYTHON),
    "a line of 45%": (histories.BACKWARD, histories.RUNNING),
}
JOBS = ((0.05, None), (0.05, (60, 10)), (0.5, (600, 120)), (5, None), (0.05, (5, 2)))
"""The length of a step, and the period and length of an evaluation, in seconds."""
HOURS, TRIALS, DAYS, RANKS = 7, 20, 30, 64


@contextmanager
def daemon(history: str = "on") -> Iterator[tuple[Client, dict[str, str]]]:
    with tempfile.TemporaryDirectory() as folder:
        flags = {"dir": folder, "store": f"{folder}/store", "history": history}
        settings = load_settings("/dev/null", **flags)
        variables = {f"PROFD_{name.upper()}": value for name, value in flags.items()}
        with subprocess.Popen(
            [sys.executable, "-m", "profd.daemon.main"], env=variables, stderr=subprocess.DEVNULL
        ) as process:
            while not settings.control_socket.exists():
                time.sleep(0.1)
            try:
                with Client(settings) as client:
                    yield client, {**client.job_environment(), **variables}
            finally:
                process.terminate()


def generated() -> Iterator[Row]:
    for name, machine in MACHINES.items():
        for what, line in LINES.items():
            runs = (series(n, 400, lines=adding(line, 0.1, 200), **machine) for n in range(TRIALS))
            firsts = [found[0] for found in map(changes_in, runs) if found]
            count = sum(each.where == line[0] and each.until - START <= 320 for each in firsts)
            target = TRIALS // 20 if name == "quiet" else None
            title = f"Generated, {name}: 10% slower by {what}, missed in 2 minutes, of {TRIALS}"
            yield Row(title, TRIALS - count, "", target)
    false = sum(
        len(changes_in(series(200 + seed, HOURS * 3600, step_s, evaluation=evaluation, **machine)))
        for machine in MACHINES.values()
        for seed, (step_s, evaluation) in enumerate(JOBS)
    )
    hours = HOURS * len(MACHINES) * len(JOBS)
    yield Row(f"Generated: false changes in {hours} steady hours", false, "", hours / 100)


def stored() -> Iterator[Row]:
    """A model of 200 lines, with 14 gauges. Ageing makes the same of wide buckets as of narrow."""
    lines = {
        (f"forward (/job/models/blocks.py:{n})", histories.RUNNING): 1 / 200 for n in range(200)
    }
    gauges = tuple(Gauge(name=f"device_figure_{n}_bytes", value=7.3e10 + n) for n in range(14))
    pattern = list(islice(series(0, inf, lines=lambda time: lines), 150))
    wide = histories.aged(pattern, 1e9)[0]
    with daemon() as (client, environment):
        path = RunStore(client.settings.store, 1 << 40).path(run_id := "run-00000001")
        path.parent.mkdir()
        began = moment = time.time() - DAYS * 86400
        step = 1
        while moment < time.time():
            with run_file.opened(path, to_write=True) as file:
                for each in pattern if moment > time.time() - 86400 else [wide] * 12:
                    file.add([replace(each, start=moment, step=step, gauges=gauges)])
                    moment, step = moment + each.seconds, step + each.steps
                file.age(moment)
                times = {"started": began, "first_step_at": began, "last_step_at": moment}
                file.put("run", Run(id=run_id, steps=step, ended=moment, **times))
        yield Row(f"History of one rank for {DAYS} days", path.stat().st_size / 2**20, "MB", 20)
        seconds = []
        for _ in range(5):
            start = time.monotonic()
            argv = [sys.executable, "-m", "profd.cli", "history", run_id]
            subprocess.run(argv, env=environment, check=True, capture_output=True)
            seconds.append(time.monotonic() - start)
        yield Row("profctl history of it", median(seconds), "s", 1)


def real() -> Iterator[Row]:
    """Each job becomes 10% slower after 30 s. Every other one has a busy neighbour."""
    delays, wrong = [], 0
    for trial, kind in enumerate(("python", "python", "operator", "operator", "sleep", "sleep")):
        with daemon() as (client, environment), ExitStack() as stack:
            if trial % 2:
                stack.enter_context(neighbour(trial))
            argv = [sys.executable, JOB, "--kind", kind, "--after", "30", "--seconds", "155"]
            job = stack.enter_context(subprocess.Popen(argv, env=environment, stdout=-1))
            stack.callback(job.kill)
            assert job.stdout is not None
            began = json.loads(job.stdout.readline())
            while job.poll() is None and not (found := client.incidents(job.pid)):
                time.sleep(1)
            is_right = bool(found) and found[0].where.startswith("audit")
            delays.append(time.time() - began if is_right else inf)
            wrong += delays[-1] > 120
            print(kind, trial % 2, delays[-1], found, file=sys.stderr, flush=True)
    yield Row(f"Real jobs: 10% slower, missed in 2 minutes, of {len(delays)}", wrong, "", 0)
    yield Row("Real jobs: median time until the incident", median(delays), "s", 120)


def ranks() -> Iterator[Row]:
    cores = {}
    for history in ("off", "on"):
        with daemon(history) as (client, environment):
            argv = [sys.executable, JOB, "--ranks", str(RANKS), "--seconds", "150"]
            with subprocess.Popen(argv, env=environment) as job:
                while sum(bool(each.step) for each in client.processes()) < RANKS:
                    time.sleep(2)
                time.sleep(40)
                own = psutil.Process(client.info().pid)
                own.cpu_percent()
                time.sleep(80)
                cores[history], size = own.cpu_percent(), own.memory_info().rss / 2**20
                job.wait()
            yield Row(
                f"The daemon with {RANKS} ranks, history {history}", cores[history], "% of a core"
            )
            yield Row("Its memory", size, "MB")
    yield Row("With history, against without", cores["on"] / cores["off"], "×")


def measure(*parts: str) -> Iterator[Row]:
    for part in (generated, stored, real, ranks):
        if part.__name__ in parts or not parts:
            yield from part()


if __name__ == "__main__":
    for row in measure(*sys.argv[1:]):
        print(row, flush=True)
