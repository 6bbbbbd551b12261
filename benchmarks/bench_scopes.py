"""What scopes cost: idle, and as all that a capture records."""

import time
import timeit
from collections.abc import Iterator
from statistics import median

from torch.profiler import record_function

from benchmarks.harness import running, step_times
from benchmarks.rows import Row
from profd import agent


def idle() -> Row:
    def microseconds(statement: str, number: int) -> float:
        names = {"agent": agent, "record_function": record_function}
        return timeit.timeit(statement, globals=names, number=number) / number * 1e6

    rounds = [
        (
            microseconds("with agent.scope('a'): pass", 100_000),
            microseconds("with record_function('a'): pass", 4_000),
        )
        for _ in range(21)
    ]
    ours, theirs = map(median, zip(*rounds, strict=True))
    return Row("Idle `agent.scope`", ours, "µs", 1 / 25, theirs, "`record_function`")


def slowdown(title: str, target: float | None, **options: object) -> Row:
    """Recorded steps against the steps just before them, in the median of fifteen rounds."""
    rounds = []
    with running() as (site, job):
        for _ in range(15):
            step_times(job)
            time.sleep(0.4)
            normal = median(step_times(job).values())
            [recorded] = site.capture(job, active_iters=50, **options).targets
            times = step_times(job)
            window = median(times[n] for n in range(recorded.first_step, recorded.last_step + 1))
            rounds.append((window / normal, window, normal))
    _, window, normal = sorted(rounds)[len(rounds) // 2]
    return Row(title, window, "ms", target, normal, "not recording")


def measure() -> Iterator[Row]:
    yield idle()
    yield slowdown("Step time with `--scopes user`", 1.03, scopes=("user",))
    yield slowdown("Step time with all scopes", None)
