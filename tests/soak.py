"""`make soak`: thousands of random captures of awkward jobs, while daemons and clients are killed.

The jobs run under the guard allocator, so a use of freed profiler memory is a crash. Afterwards
each is run again with no agent, for the same number of steps, and must give the same bits. Then
come the exits and forks of `make exits`.
"""

import argparse
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from statistics import median

from msgspec.structs import replace

from profd.client import Client, Options, Rule
from profd.model import Busy, NoAgent, ProfdError, State, Unreachable
from profd.model._records import is_past
from tests.exits import __main__ as exits
from tests.support.site import PATIENCE_S, PROFCTL, Site, build_guard, eventually

PROGRAMS = ("plain", "ddp", "threaded", "compiled", "forking", "green", "solver", "forked_tasks")
PROGRAMS += ("churn",)
KINETO_FLAGS = ("shapes", "memory", "inline_finish")
FLAGS = ("shapes", "stacks", "memory", "modules", "workers", "inline_finish")
GROWTH_LIMIT = 12 << 20
REPLAY_S = 1800
STARTING = threading.Lock()  # one new daemon after a kill, and not one for each thread


def random_options(rng, ring):
    if rng.random() < (0.3 if ring else 0.05):
        return Options(**rng.choice([{"last_steps": rng.randint(1, 3)}, {"last_s": 0.1}]))
    length = rng.choice([{"active_iters": rng.randint(1, 4)}] * 3 + [{"duration_s": 0.05}])
    return Options(
        **length,
        **{flag: rng.random() < 0.2 for flag in FLAGS if not (ring and flag in KINETO_FLAGS)},
        recorder="ring" if ring else "kineto",
        wait=rng.choice([0, 0, 1]),
        warmup=rng.choice([None, None, 1]),
        repeat=rng.choice([None, None, None, 2]),
        scopes=rng.choice([(), (), (), ("user",), ("function", "backward")]),
        max_memory_bytes=rng.choice([None] * 9 + [1 << 20]),
    )


def one_capture(site, job, rng, tally, ring):
    if rng.random() < (0.002 if ring else 0.01):
        command = [*PROFCTL, "trigger", "--pid", str(job.pid), "--duration", "1s"]
        with subprocess.Popen(command, env=site.env, stderr=subprocess.PIPE) as cli:
            cli.stderr.readline()
            cli.kill()
        tally["clients killed"] += 1
    options, capture, action = random_options(rng, ring), None, rng.random()
    if "churn" in job.process.args:  # the tracer of Python calls needs one thread to stay
        options = replace(options, stacks=False)
    deadline = time.monotonic() + PATIENCE_S
    while capture is None or not capture.state.final:
        assert job.process.poll() is None, f"a job died, status {job.process.poll()}: {job.stderr}"
        assert time.monotonic() < deadline, f"a capture hangs: {capture}"
        try:
            with STARTING:
                client = Client(site.settings)
            with client:
                if capture is None:
                    if action > 0.9:
                        client.steps(job.pid), client.stacks(job.pid)
                    if action > 0.97:
                        [found, *_] = client.memory(job.pid, duration_s=0.5)
                        assert not any("could not be read" in each for each in found.notes), found
                        tally["looks at memory"] += 1
                    capture = client.trigger(job.pid, options)
                    if action < 0.2:
                        time.sleep(rng.random() / 10)
                        (client.stop if action < 0.1 else client.cancel)(capture.id)
                capture = client.wait(capture.id)
                with suppress(ProfdError):  # or each later capture would list them all
                    client.remove(capture.id)
        except NoAgent as error:
            assert "switched itself off" not in str(error), error
        except (Busy, Unreachable):
            time.sleep(0.05)
    [target] = capture.targets
    if capture.state is State.COMPLETE and options.active_iters:
        assert target.steps == options.active_iters * (options.repeat or 1), capture
    # Past steps are taken by the daemon alone, so they are lost if it is killed in that moment.
    lost = is_past(options) and "daemon was restarted" in target.reason
    tally["past steps lost with their daemon"] += lost
    if action >= 0.2 and options.max_memory_bytes is None and not lost:
        assert capture.state is State.COMPLETE, capture
    tally[capture.state.value] += 1


def exercise(site, job, captures, seed, ring):
    """Returns the outcomes, and the job's resources after a fifth of the captures and after all."""
    rng, tally, readings = random.Random(seed), Counter(), []
    for number in range(captures):
        one_capture(site, job, rng, tally, ring)
        if (number + 1) % 500 == 0:
            print(f"pid {job.pid}: {number + 1:,} of {captures:,} captures", flush=True)
        if captures // 5 <= number < captures // 5 + 9 or number >= captures - 9:
            readings.append(job.ask("resources"))
    # A reading may have a capture's files too, or lack the socket while the daemon is dead.
    early, late = (
        {key: (min if key == "threads" else median)(r[key] for r in part) for key in readings[0]}
        for part in (readings[:9], readings[-9:])
    )
    return tally, {key: late[key] - early[key] for key in early}


def kill_daemons(site, over, rng, tally, ring):
    while not over.wait(rng.uniform(5, 60 if ring else 25)):
        with suppress(Unreachable), Client(site.settings, start=False) as client:
            os.kill(client.info().pid, signal.SIGKILL)
            tally["daemons killed"] += 1


def start(site, program, *args, **options):
    if program == "ddp":
        return site.ranks("soak.ddp", *args, **options)
    return [site.job(f"soak.{program}", *args, **options)]


def ending(job):
    """torch.compile logs a line of its own, which begins with the time and the pid."""
    return job.process.wait(PATIENCE_S), re.sub(r"(?m)^W\d{4} \S+ \d+ ", "", job.stderr)


def check_bits(site, program, jobs):
    results = [job.expect("done") for job in jobs]
    references = start(site, program, str(results[0][0]), agent=False, ready=False)
    assert [job.expect("done", REPLAY_S) for job in references] == results, program
    ours, theirs = ([ending(job) for job in group] for group in (jobs, references))
    assert ours == theirs, f"{program} ended with {ours}, and with no agent {theirs}"
    print(f"{program}: {results[0][0]:,} steps; the same bits, status and stderr", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--captures", type=int, default=2004)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    parser.add_argument("--ring", action="store_true", help="use the ring, and not Kineto")
    parser.add_argument("--exits", type=int, default=1000, help="and as many forks in C")
    arguments = parser.parse_args()
    if not arguments.ring:  # Kineto's window ends with its thread
        arguments.programs = [program for program in arguments.programs if program != "churn"]
    site, over, total = Site(), threading.Event(), Counter()
    try:
        # The ring frees nothing. Its jobs leave more of the CPU to its many captures.
        guarded = {"PAUSE": "0.1"} if arguments.ring else build_guard(site.root)
        groups = {program: start(site, program, env=guarded) for program in arguments.programs}
        jobs = [(program, job) for program, group in groups.items() for job in group]
        eventually(lambda: len(site.client.processes()) >= len(jobs))
        # So stacks are sampled all along. At 3x, incidents' captures would crowd out the ring's.
        site.client.add_rule(Rule(slow_factor=10 if arguments.ring else 3, hang_s=10))
        each = max(-(-arguments.captures // len(jobs)), 25)
        with ThreadPoolExecutor(len(jobs) + 1) as pool:
            try:
                pool.submit(
                    kill_daemons, site, over, random.Random(arguments.seed), total, arguments.ring
                )
                runs = [
                    pool.submit(
                        exercise, site, job, each, f"{arguments.seed} {index}", arguments.ring
                    )
                    for index, (_, job) in enumerate(jobs)
                ]
                for run in as_completed(runs):
                    if (error := run.exception()) is not None:
                        print(f"Failed: {error}", flush=True)  # now, as the others take minutes
                results = [run.result() for run in runs]
            finally:
                over.set()
        for (program, _), (tally, growth) in zip(jobs, results, strict=True):
            total.update(tally)
            print(f"{program}: growth over its last four fifths {growth}", flush=True)
        print(f"{each * len(jobs)} captures: {dict(total)}", flush=True)
        for group in groups.values():
            group[0].process.stdin.close()
        with ThreadPoolExecutor(len(groups)) as pool:
            list(pool.map(lambda program: check_bits(site, program, groups[program]), groups))
        for _, growth in results:
            assert growth["memory"] < GROWTH_LIMIT and growth["threads"] <= 0 >= growth["files"]
    finally:
        site.close()
    count = arguments.exits
    return count and exits.main(
        [f"--count={count}", f"--forks={count}", f"--seed={arguments.seed}"]
    )


if __name__ == "__main__":
    sys.exit(main())
