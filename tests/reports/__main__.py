"""`make reports`: scores profd's answers on jobs that hang, die or leak as users have reported."""

import argparse
import importlib
import itertools
import json
import queue
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

from tests.reports.case import CASES
from tests.support.site import ROOT, Site

MODULES = ("hangs", "ranks", "deaths", "leaks")
SETTLE_S, DEATH_S, POSTMORTEM_S = 4, 30, 10
LEAST_GROWTH = {"bytes": 1 << 20, "threads": 1, "children": 1}
FAILURES = (AssertionError, queue.Empty, subprocess.TimeoutExpired, psutil.Error)


@contextmanager
def started(site, name, case, agent):
    """The job's ranks, once it is at its fault."""
    folder = site.root / name
    folder.mkdir()
    command = [sys.executable, "-m", case.job.__module__, name]
    try:
        for rank in range(case.ranks):
            env = {"SCRATCH": str(folder), "TMPDIR": str(site.root)}
            if case.ranks > 1:
                env.update(RANK=str(rank), WORLD_SIZE=str(case.ranks))
            site.start(command, agent=agent, env=env, cwd=ROOT)
        site.jobs[case.rank or 0].expect("fault")
        if case.command == "postmortem":
            for job in site.jobs:
                job.process.wait(DEATH_S)
        yield site.jobs
    finally:
        while site.jobs:
            site.jobs.pop().kill()


def prose(reply):
    """The answer as a user reads it, without the stacks and tables below it."""
    if "leaks" not in reply:
        return reply["finding"]
    parts = [process["finding"] for process in reply["processes"]]
    for leak in reply["leaks"]:
        parts += [
            f"{key.capitalize()}: {leak[key]}"
            for key in ("holder", "description", "where", "advice")
            if leak[key]
        ]
    return " ".join(filter(None, parts))


def ask(site, case, jobs):
    """What the answer lacks, and the answer."""
    dead = case.command == "postmortem"
    time.sleep(1 if dead else SETTLE_S)
    pids = [word for job in jobs for word in ("--pid", job.pid)]
    deadline = time.monotonic() + (POSTMORTEM_S if dead else 0)
    while True:
        done = site.profctl(case.command, *pids, "--json", status=None)
        with suppress(ValueError, KeyError):
            answer = prose(json.loads(done.stdout)) or ""
            return case.lacks(answer), answer
        if time.monotonic() > deadline:
            return ["an answer"], (done.stdout + done.stderr).strip()
        time.sleep(0.5)


def takes_steps(job):
    """Whether it has ended a step since the last time of asking."""
    steps = 0
    with suppress(queue.Empty):
        while True:
            job.expect("step", timeout=0)
            steps += 1
    return steps > 0


def check_hang(case, jobs):
    time.sleep(1)
    for job in jobs:
        takes_steps(job)
    time.sleep(SETTLE_S)
    assert all(job.process.poll() is None for job in jobs), "it ended"
    assert not any(takes_steps(job) for job in jobs), "it still takes steps"
    return f"It lives, and took no step for {SETTLE_S} s."


def check_death(case, jobs):
    job = jobs[case.rank or 0]
    status = job.process.returncode
    ending = signal.Signals(-status).name if status < 0 else job.stderr
    assert status and re.search(case.ends, ending), f"status {status}: {ending}"
    return f"It ended with status {status}, and /{case.ends}/."


def check_growth(case, jobs):
    process, readings = psutil.Process(jobs[0].pid), []
    for _ in range(4):
        time.sleep(1.5)
        children = process.children(recursive=True)
        size = sum(each.memory_full_info().pss for each in [process, *children])
        now = {"bytes": size, "threads": process.num_threads(), "children": len(children)}
        readings.append(now)
        assert takes_steps(jobs[0]), "it takes no steps"
    for key in {"bytes", case.grows}:
        for before, after in itertools.pairwise(readings):
            assert after[key] - before[key] >= LEAST_GROWTH[key], f"no more {key}: {readings}"
    return f"Its {case.grows} went from {readings[0][case.grows]:,} to {now[case.grows]:,}."


CHECKS = {"stacks": check_hang, "postmortem": check_death, "memory": check_growth}


def sit(site, name, case, plain):
    try:
        with started(site, name, case, agent=not plain) as jobs:
            if plain:
                lacking, answer = [], CHECKS[case.command](case, jobs)
            else:
                lacking, answer = ask(site, case, jobs)
    except FAILURES as error:
        lacking, answer = ["a run as declared"], f"{type(error).__name__}: {error}"
    print(f"{'MISS' if lacking else 'ok  '} {name:26} {answer}", flush=True)
    if lacking:
        print(f"     It lacks {', and '.join(lacking)}.", flush=True)
    return not lacking


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="jobs, or their modules [all]")
    parser.add_argument(
        "--plain", action="store_true", help="run without profd, and check only each job's fault"
    )
    options = parser.parse_args()
    for module in MODULES:
        importlib.import_module(f"tests.reports.{module}")
    if unknown := {*options.names} - {*CASES, *MODULES}:
        parser.error(f"no job {', '.join(sorted(unknown))}. Choose from {', '.join(CASES)}")
    cases = {
        name: case
        for name, case in CASES.items()
        if not options.names or {name, case.job.__module__.split(".")[-1]} & {*options.names}
    }
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the jobs are killed
    site = Site()
    try:
        if not options.plain:
            site.client.info()
        right = sum(sit(site, name, case, options.plain) for name, case in cases.items())
    finally:
        site.close()
    print(f"\n{'As declared' if options.plain else 'Right'} on {right} of {len(cases)}.")
    return options.plain and right < len(cases)


if __name__ == "__main__":
    raise SystemExit(main())
