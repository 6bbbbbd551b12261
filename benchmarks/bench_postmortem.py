"""What reading its collectives costs a rank, and how long dump files take to explain."""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.rows import Row
from tests.support import dumps
from tests.support.site import PROFCTL, Site

WIDTH = 8
FR_TRACE = "import sys; from tests.faults.peer import culprits; culprits(sys.argv[1])"


def seconds(*command: object) -> float:
    began = time.monotonic()
    subprocess.run([*map(str, command)], check=True, capture_output=True)
    return time.monotonic() - began


def hang(ranks: int, entries: int, folder: Path) -> Path:
    """One rank stops in the last step."""
    programs = [dumps.grid_step(r, WIDTH, ranks // WIDTH) * (entries // 6) for r in range(ranks)]
    del programs[ranks // 3][-4:]
    shutil.rmtree(folder, ignore_errors=True)
    return dumps.write(dumps.run(programs), folder)


def live() -> Iterator[Row]:
    site = Site()
    try:
        site.client.info()
        job, _ = site.ranks("deaths.waiting", env={"PROFD_JOB": "hung"})
        read, alone = [], []
        for _ in range(15):
            job.ask("report")
            site.client.stacks(job.pid)
            read.append(job.ask("report")["pause"] * 1e3)
            time.sleep(0.2)
            alone.append(job.ask("report")["pause"] * 1e3)
    finally:
        site.close()
    yield Row(
        "Longest 1 ms sleep of a rank that is read",
        median(read),
        "ms",
        None,
        median(alone),
        "left alone",
    )


def with_workers() -> Iterator[Row]:
    """One worker of one rank is stuck. Each rank times a thread of its own that keeps sleeping."""
    site = Site()
    try:
        site.client.info()
        ranks = site.ranks("waits.loading_rank", count=4, env={"PROFD_JOB": "loading"})
        time.sleep(3)
        times, pauses, usual = [], [], []
        for _ in range(9):
            for rank in ranks:
                rank.ask("pause")
            site.json("list")  # it wakes the same processes, which then compete for the cores
            usual.append(max(rank.ask("pause") for rank in ranks) * 1e3)
            began = time.monotonic()
            finding = site.json("stacks", "--job", "loading")["finding"]
            times.append(time.monotonic() - began)
            pauses.append(max(rank.ask("pause") for rank in ranks) * 1e3)
            assert "is in retry" in finding, finding
    finally:
        site.close()
    yield Row("Whole `profctl stacks` on four ranks with eight workers each", median(times), "s", 3)
    name = "Longest 1 ms sleep of any of those ranks meanwhile"
    yield Row(name, median(pauses), "ms", 50)
    yield Row("The same, during `profctl list`", median(usual), "ms")


def measure() -> Iterator[Row]:
    yield from live()
    yield from with_workers()
    with tempfile.TemporaryDirectory() as root:
        folder = Path(root, "dumps")
        for entries in (200, 2000):
            small = seconds(*PROFCTL, "postmortem", hang(128, entries, folder))
            peer = seconds(sys.executable, "-c", FR_TRACE, folder)
            yield Row(f"128 dumps of {entries:,} entries", small, "s", None, peer, "fr_trace")
            large = seconds(*PROFCTL, "postmortem", hang(1024, entries, folder))
            yield Row(f"1,024 dumps of {entries:,} entries", large, "s", 5)
            yield Row("The same, against 128", large, "s", 8, small, "128 dumps")
