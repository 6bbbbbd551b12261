"""`make device-soak`: jobs on the simulator make the same CUDA calls with profd as without it.

Only the calls for profd's events may differ. Each job stalls once. Meanwhile profd watches it,
reads its stacks and steps, and captures it with the ring. Kineto's calls have tests of their own.
"""

import argparse
import queue
import random
import sys
from collections import Counter
from contextlib import suppress

from profd.client import Options, Rule, diagnose_hang
from profd.model import Busy, NoAgent, Selector
from tests.simulator.site import SimulatedSite

PROGRAMS = {"ddp": 2, "fsdp2": 2, "new_graphs": 2, "replays": 1}
"""With their numbers of processes."""
RECORD = "cudaEventRecordWithFlags"
FOR_EVENTS = {RECORD, "cudaEventCreateWithFlags", "cudaEventQuery", "cudaEventElapsedTime"}
FOR_EVENTS |= {"cudaStreamIsCapturing", "cudaThreadExchangeStreamCaptureMode", "cudaSetDevice"}
BY_TIMING = {"cudaStreamWaitEvent", "cudaHostAlloc"}
"""torch skips these where the device has got far enough, so any two runs differ in them."""


def start(site, program, steps, agent):
    arguments = ("device_soak.run", program, str(steps))
    if PROGRAMS[program] > 1:
        return site.ranks(*arguments, count=PROGRAMS[program], agent=agent)
    return [site.job(*arguments, agent=agent)]


def disturb(site, jobs, rng, tally):
    who = Selector(pids=tuple(job.pid for job in jobs))
    options = rng.choice([Options(last_steps=2), Options(active_iters=2, recorder="ring")])
    diagnose_hang(site.client, who), site.client.steps(jobs[0].pid), site.client.goodput(who)
    tally["readings"] += 1
    with suppress(Busy, NoAgent):
        site.client.trigger(who, options)
        tally["captures"] += 1


def finish(jobs, meanwhile):
    """What each job says at its end, with its status."""
    results = []
    while len(results) < len(jobs):
        try:
            results.append(jobs[len(results)].expect("done", 0.5))
        except queue.Empty:
            meanwhile()
    for job in jobs:
        job.process.stdin.close()
    for job, result in zip(jobs, results, strict=True):
        result.update(status=job.process.wait(60), stderr_lines=len(job.stderr.splitlines()))
    return results


def compare(site, program, steps, rng):
    """Prints a line for each process. Returns whether all is the same."""
    tally, is_same = Counter(), True
    alone = finish(start(site, program, steps, agent=False), lambda: None)
    jobs = start(site, program, steps, agent=True)
    watched = finish(jobs, lambda: disturb(site, jobs, rng, tally))
    for rank, (before, after) in enumerate(zip(alone, watched, strict=True)):
        events = after["calls"].get(RECORD, 0) - before["calls"].get(RECORD, 0)
        for result in (before, after):
            calls = result.pop("calls")
            result.update({name: calls[name] for name in calls.keys() - FOR_EVENTS - BY_TIMING})
        pairs = {key: (before.get(key), after.get(key)) for key in {*before, *after}}
        differences = {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
        shown = {key: after[key] for key in ("launches", "syncs", "graphs_run", "contexts")}
        verdict = f"DIFFERS: {differences}" if differences else "the same"
        print(f"{program} {rank}: {verdict}. {shown}, {events:,} events, {dict(tally)}", flush=True)
        is_same &= not differences and events > 0 and after["status"] == 0
    return is_same


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    options = parser.parse_args()
    site, rng = SimulatedSite(), random.Random(options.seed)
    try:
        site.client.add_rule(Rule(hang_s=2))
        return sum(not compare(site, each, options.steps, rng) for each in options.programs)
    finally:
        site.close()


if __name__ == "__main__":
    sys.exit(main())
