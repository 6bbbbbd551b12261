"""What a capture costs the job: its longest step, and the memory that it keeps."""

import time
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from benchmarks.harness import running, step_times
from benchmarks.rows import Row

RUNS = 5


class Ours(NamedTuple):
    longest: float
    normal: float
    kept: float
    start: float
    stop: float


def ours(model: str, steps: int) -> Ours:
    """The first capture of a fresh job; the agent's own time is that of the second."""
    with running(model) as (site, job):
        before = job.ask("memory")
        time.sleep(3 if model != "dense" else 1)
        normal = median(step_times(job).values())
        site.capture(job, active_iters=steps)
        longest = max(step_times(job).values())
        kept = job.ask("memory") - before
        [second] = site.capture(job, active_iters=3).targets
    return Ours(longest, normal, kept, second.start_ms, second.stop_ms)


def theirs(model: str, steps: int) -> tuple[float, float]:
    with running(model, agent=False) as (_, job):
        before = job.ask("memory")
        return job.ask(f"profile {steps}"), job.ask("memory") - before


def measure() -> Iterator[Row]:
    runs = [(ours("dense", 50), theirs("dense", 50)) for _ in range(RUNS)]
    longest, normal, kept, start, stop = map(median, zip(*(run[0] for run in runs), strict=True))
    freeze, their_kept = map(median, zip(*(run[1] for run in runs), strict=True))
    yield Row("Longest step, 50-step window", longest, "ms", 1 / 50, freeze, "torch.profiler")
    yield Row("The same", longest, "ms", 4, normal, "a normal step")
    yield Row("Memory kept after it", kept, "MB", 1 / 20, their_kept, "torch.profiler")
    yield Row("Agent's time on the training thread, to start", start, "ms", 2)
    yield Row("The same, to stop", stop, "ms", 2)
