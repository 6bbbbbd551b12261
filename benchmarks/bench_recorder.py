"""The flight recorder: its cost when always on and in a window, and how soon it answers."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import mean, median

from benchmarks.bench_trigger import command_seconds
from benchmarks.harness import average_step_ms, median_pair, running, step_ends, step_times
from benchmarks.rows import Row
from tests.support.site import ROOT, Job, Site


def always_on(
    model: str, groups: int, size: int, python: str = sys.executable, **env: str
) -> Iterator[Row]:
    """Each group of rounds is long enough to have some steps with operators."""
    site = Site()
    try:
        site.client.info()
        command = [python, "-m", "benchmarks.always_on_job", model, str(groups * size)]
        figures = site.start(command, agent=False, env=env, cwd=ROOT).expect("figures", 900)
    finally:
        site.close()
    sides = list(zip(*figures["pairs"], strict=True))
    starts = range(0, groups * size, size)
    on, off = median_pair(
        [(mean(sides[0][at : at + size]), mean(sides[1][at : at + size])) for at in starts]
    )
    yield Row(f"Step time with all that is always on, {model}", on, "ms", 1.02, off, "off")
    yield Row("Its memory, with the rest of the agent", figures["memory_mb"], "MB", 40)
    yield Row("Steps that have their operators", 100 * figures["share"], "%")


def added_time(site: Site, job: Job) -> Iterator[Row]:
    """No recorder's name means Kineto with no ring beside it."""
    ratios: dict[str, list[float]] = {"ring": [], "": []}
    normals = []
    for _ in range(31):
        for recorder, found in ratios.items():
            before = average_step_ms(job, 0.1)
            first = site.capture(job, active_iters=10, recorder=recorder).targets[0].first_step
            times = step_times(job)
            found.append(median(times[n] for n in range(first, first + 10)) / before)
            normals.append(before)
    ring, kineto = ((median(found) - 1) * median(normals) for found in ratios.values())
    yield Row("Time that a window adds to a step", ring, "ms", 0.6, kineto, "Kineto")
    yield Row(
        "The step in that window", median(normals) + ring, "ms", None, median(normals), "normal"
    )


def answer_seconds(site: Site, job: Job) -> float:
    step_ends(job)
    site.profctl("trigger", "--pid", job.pid, "--pa", 50)
    printed = time.monotonic()
    return printed - step_ends(job)[site.client.capture("last").targets[0].last_step] / 1e3


def held_mb(pid: int) -> float:
    """Resident memory, and the files in memory that the job has written but not mapped."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    total = 1024 * sum(int(x.split()[1]) for x in lines if x.startswith(("RssAnon", "RssShmem")))
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            if (name := os.readlink(link)).startswith("/memfd:") and "profd-ring" not in name:
                total += link.stat().st_size
    return total / 2**20


def long_window(site: Site, job: Job) -> tuple[float, float]:
    """How many normal steps its longest is above the job's own worst, and the peak growth."""
    before, readings, over = held_mb(job.pid), [], threading.Event()

    def watch() -> None:
        while not over.wait(0.05):
            readings.append(held_mb(job.pid))

    threading.Thread(target=watch).start()
    try:
        step_ends(job)
        began = time.monotonic()
        site.capture(job, active_iters=500)
        longest = max(step_times(job).values())
        time.sleep(time.monotonic() - began)
        alone = list(step_times(job).values())
    finally:
        over.set()
    return max(longest - max(alone), 0) / median(alone), max(readings) - before


def measure() -> Iterator[Row]:
    with running() as (site, job):
        time.sleep(3)  # the ring takes its memory
        last = median(command_seconds(site, job, "--last", 3) for _ in range(9))
        yield Row("Whole `profctl trigger --last 3`", last, "s", 0.5)
        answer = median(answer_seconds(site, job) for _ in range(5))
        yield Row("`--pa 50`, from the window's end to the printed answer", answer, "s", 0.5)
        yield from added_time(site, job)
        excess, growth = zip(*(long_window(site, job) for _ in range(3)), strict=True)
        title = "Longest step of a 500-step window, above the job's own worst"
        yield Row(title, median(excess), "normal steps", 2)
        yield Row("The job's peak growth in that window", max(growth), "MB", 64)
    yield from always_on("dense", 61, 5)
    yield from always_on("distilgpt2", 41, 1)
