"""How long `profctl memory` holds up a job with a million objects."""

import time
from collections.abc import Iterator
from statistics import median

from benchmarks.rows import Row
from tests.support.site import Site


def measure() -> Iterator[Row]:
    site, looked_at, alone, times = Site(), [], [], []
    try:
        site.client.info()
        job = site.job("leaks.million")
        for _ in range(5):
            job.ask("longest")
            began = time.monotonic()
            site.profctl("memory", "--pid", job.pid)
            times.append(time.monotonic() - began)
            looked_at.append(job.ask("longest") * 1e3)
            time.sleep(times[-1])
            alone.append(job.ask("longest") * 1e3)
    finally:
        site.close()
    yield Row(
        "Longest step of a job with a million objects, while it is looked at",
        max(looked_at),
        "ms",
        50,
    )
    yield Row("The same, left alone", max(alone), "ms")
    yield Row("Whole `profctl memory`", median(times), "s")
