"""`profctl compare` and its peers on the same pairs, beside a neighbour that comes and goes.

`python -m benchmarks.bench_compare TRIALS PEER_TRIALS` runs fewer than the 20 of each kind.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from math import hypot, sqrt
from pathlib import Path
from statistics import median

from benchmarks.rows import Row

JOB = Path(__file__).with_name("compared_job.py")
CHANGE = 0.05
KINDS = ("python", "operator", "sleep", "longer")
NEIGHBOUR = """
import os, random, sys, time
os.sched_setaffinity(0, {int(sys.argv[1])})
chance, parent, edge = random.Random(sys.argv[2]), os.getppid(), float(sys.argv[3])
while os.getppid() == parent:
    edge += chance.expovariate(1)
    time.sleep(max(edge - time.time(), 0))
    edge += chance.expovariate(1)
    while time.time() < edge:
        pass
"""


@contextmanager
def neighbour(seed: int) -> Iterator[None]:
    """It takes all cores for half of the time, in random stretches of a second on average."""
    hogs = [
        subprocess.Popen([sys.executable, "-c", NEIGHBOUR, *map(str, (core, seed, time.time()))])
        for core in os.sched_getaffinity(0)
    ]
    try:
        yield
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


def command(*words: object) -> str:
    return shlex.join(map(str, (sys.executable, JOB, *words)))


@cache
def extra_for(kind: str, *options: object) -> int:
    """The job's own clock says how much of this kind makes its step 5% longer."""
    extra = 50
    for _ in range(2):
        trial = command(*options, "--kind", kind, "--extra", extra, "--steps", 200)
        extra = round(extra * CHANGE / float(subprocess.check_output(trial, shell=True)))
    return extra


def with_profd(a: str, b: str, folder: str) -> tuple[str, str]:
    """The verdict, and the first line's function."""
    out = subprocess.run(
        [sys.executable, "-m", "profd.cli", "compare", "--json", a, b],
        capture_output=True,
        check=True,
    ).stdout
    found = json.loads(out)
    seen = {name: found[name] for name in ("change", "low", "high", "rounds", "seconds")}
    print(seen, found["a"]["launches"], found["lines"][:2], file=sys.stderr)
    if found["significance"] != "change":
        return "", ""
    where = found["lines"][0]["where"] if found["lines"] else ""
    return "slower" if found["change"] > 0 else "faster", where


def with_train_doctor(a: str, b: str, folder: str) -> tuple[str, str]:
    program = Path(sys.executable).with_name("train-doctor")
    words = ["compare", "--baseline", a, "--candidate", b, "--json", "--quiet", "--out", folder]
    out = subprocess.run([program, *words], capture_output=True, cwd=folder).stdout
    verdict = json.loads(out)["verdict"]
    return verdict if verdict in ("slower", "faster") else "", ""


def with_hyperfine(a: str, b: str, folder: str) -> tuple[str, str]:
    """It times whole runs, and gives no verdict: here that is two standard errors."""
    path, runs = Path(folder, "times.json"), [f"{each} --steps 200" for each in (a, b)]
    subprocess.run(["hyperfine", "--export-json", path, *runs], capture_output=True, check=True)
    first, second = json.loads(path.read_text())["results"]
    error = hypot(*(each["stddev"] / sqrt(len(each["times"])) for each in (first, second)))
    gap = second["mean"] - first["mean"]
    return "" if abs(gap) < 2 * error else "slower" if gap > 0 else "faster", ""


def trials(tool, count: int, is_changed: bool) -> tuple[int, float]:
    """How many answers were wrong, and the median seconds. Every other four have one thread."""
    wrong, seconds = 0, []
    for trial in range(count):
        kind, options = KINDS[trial % len(KINDS)], ("--threads", 1) * (trial // len(KINDS) % 2)
        extra = extra_for(kind, *options) if is_changed else 0
        a, b = (command(*options, "--kind", kind, "--extra", each) for each in (0, extra))
        with tempfile.TemporaryDirectory() as folder, neighbour(2 * trial + is_changed):
            began = time.monotonic()
            verdict, where = tool(a, b, folder)
            seconds.append(time.monotonic() - began)
        has_line = where.startswith("tokenize" if kind == "longer" else "audit")
        is_found = verdict == "slower" and (has_line or tool is not with_profd)
        wrong += not is_found if is_changed else bool(verdict)
        print(tool.__name__, kind, options, extra, verdict, wrong, file=sys.stderr, flush=True)
    return wrong, median(seconds)


def measure(count: int = 20, peer_count: int = 20) -> Iterator[Row]:
    if not shutil.which("hyperfine"):
        sys.exit("This benchmark needs hyperfine, which Debian and conda-forge have.")
    tools = (
        ("profd", with_profd, count),
        ("train-doctor", with_train_doctor, peer_count),
        ("hyperfine", with_hyperfine, peer_count),
    )
    for name, tool, times in (each for each in tools if each[2]):
        target = times / 20 if tool is with_profd else None
        for is_changed, what in (
            (True, "5% changes missed"),
            (False, "equal pairs called different"),
        ):
            wrong, seconds = trials(tool, times, is_changed)
            yield Row(f"{name}: {what}, of {times}", wrong, "", target)
            yield Row(f"{name}: median time for one of those", seconds, "s")


if __name__ == "__main__":
    for row in measure(*map(int, sys.argv[1:])):
        print(row, flush=True)
