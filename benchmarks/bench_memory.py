"""How long `profctl memory` holds up a job with a million objects."""

import time
from collections.abc import Iterator
from statistics import median

from benchmarks.rows import Row
from tests.support.site import Site

HEAPS = {
    "a million objects more than torch's": 2_100_000,
    "the largest heap that is all searched for cycles": 1_130_000,
}


def measure() -> Iterator[Row]:
    for name, blocks in HEAPS.items():
        site, looked_at, alone, times = Site(), [], [], []
        try:
            site.client.info()
            job = site.job("leaks.large", str(blocks))
            for _ in range(3):
                job.ask("longest")
                began = time.monotonic()
                site.profctl("memory", "--pid", job.pid)
                times.append(time.monotonic() - began)
                looked_at.append(job.ask("longest") * 1e3)
                time.sleep(times[-1])
                alone.append(job.ask("longest") * 1e3)
        finally:
            site.close()
        yield Row(f"Longest step, with {name}", max(looked_at), "ms", 50)
        yield Row("The same, left alone", max(alone), "ms")
    yield Row("Whole `profctl memory`", median(times), "s")
