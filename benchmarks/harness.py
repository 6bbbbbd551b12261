"""Runs the measured jobs on the tests' private daemon."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.site import Job, Site


@contextmanager
def running(model: str = "dense", agent: bool = True) -> Iterator[tuple[Site, Job]]:
    site = Site()
    try:
        site.client.info()
        job = site.start([sys.executable, Path(__file__).with_name("job.py"), model], agent=agent)
        job.expect("ready")
        time.sleep(1)
        yield site, job
    finally:
        site.close()


def step_times(job: Job) -> dict[int, float]:
    """The length in ms of each step since the last call, by its number."""
    return {int(number): length for number, length in job.ask("steps").items()}
