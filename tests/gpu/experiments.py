"""The experiments. Each is a generator of rows, and gets a daemon and a process of its own.

`python -m tests.gpu.experiments NAME DEVICE` runs one, and prints each row as JSON.
"""

import json
import sys
import traceback
from contextlib import suppress
from statistics import median

import psutil

from profd.agent._shared import reasons
from profd.client import diagnose_hang
from profd.model import Selector, State
from profd.trace import Kind
from tests.exam.sitting import count_gpus
from tests.gpu.lab import Lab, listed, outcome
from tests.gpu.table import check, skip
from tests.support.site import Site, eventually

EXPERIMENTS = {}
_PACE_STEPS = 300
# CUPTI stays loaded after a capture, which is known to slow a launch-bound job by up to a fifth.
_MAX_PACE_AFTERWARDS = 1.25
_JITTER_MS = 50
_BUDGET_BYTES = 200 * 10**6
_IDLE = "device_idle_ratio"


def experiment(function):
    EXPERIMENTS[function.__name__.replace("_", "-")] = function
    return function


@experiment
def no_context(lab):
    """What every rank would do to GPU 0, shown on one GPU: CUDA is initialised but not used."""
    job = lab.job("on_the_host")
    before = job.ask("contexts")
    capture = lab.capture(job, active_iters=3)
    name = "A capture makes no context on an unused GPU"
    if not lab.on_gpu:
        yield skip(name, "needs a GPU")
        yield lab.recorded("A capture", [capture])
    else:
        if before:
            yield skip(name, "this torch makes a context when it initialises CUDA")
        else:
            yield _same_contexts(name, [job], [before])
        expected = reasons.NO_KERNELS if before else ""  # with no context, it is a job on the CPU
        explained = capture.targets[0].reason_code == expected
        yield check("Only a job with a context lacks kernels", explained, outcome(capture))
    yield lab.exits(job)


@experiment
def ddp(lab):
    several = not lab.on_gpu or lab.simulated or count_gpus() > 1
    for placement in ("with set_device", "without set_device"):
        name = f"DDP {placement}: the same contexts"
        if not (several and lab.on_gpu):
            yield skip(name, "needs several GPUs")
        if not several and placement == "without set_device":
            continue  # with one GPU it is the same job
        jobs = lab.ranks("ddp", placement, count=2)
        before = [job.ask("contexts") for job in jobs]
        armed = [lab.trigger(job, active_iters=3) for job in jobs]
        yield lab.recorded(f"DDP {placement}", [lab.wait(capture) for capture in armed])
        if several and lab.on_gpu:
            yield _same_contexts(name, jobs, before)
        for job in jobs:  # one rank that left by itself would hang the other
            job.kill()


@experiment
def hang(lab):
    jobs = lab.ranks("ddp", "with set_device", count=2)
    client, who = lab.site.client, Selector(pids=tuple(job.pid for job in jobs))
    jobs[-1].tell("stall")
    eventually(lambda: all((p.since_step_s or 0) > 1.2 for p in client.processes() if p.step))
    records = [each.collectives for each in client.stacks(who)]
    backends = {call.backend for record in records if record for call in record.calls}
    expected = [{"nccl"}, {"nccl2"}] if lab.on_gpu else [{"gloo"}]  # the second from torch 2.15
    yield check("The collectives are read", backends in expected, ", ".join(backends) or "none")
    diagnosis = diagnose_hang(client, who)
    named = (diagnosis.kind, diagnosis.culprits) == ("absent", (1,))
    yield check("The rank that stalls is named", named, diagnosis.finding)
    jobs[-1].tell("resume")
    jobs[-1].expect("stall")
    yield lab.recorded("A capture afterwards", [lab.capture(jobs[0], active_iters=3)])
    for job in jobs:
        job.kill()


@experiment
def leak(lab):
    job, client = lab.job("leaking"), lab.site.client
    eventually(lambda: any(p.step > 400 for p in client.processes()))
    if lab.on_gpu:  # the gauges are read once a second, so those of this step have yet to come
        with suppress(AssertionError):
            eventually(lambda: _allocated(*client.processes()) > 400 << 20, timeout=10)
    [found] = client.memory(job.pid, snapshot=True)
    named = [(each.holder, round(each.bytes_per_step / 2**20, 1)) for each in found.leaks]
    yield check("The holder and its rate are named", named == [("kept", 1.0)], found.finding)
    if lab.on_gpu:
        allocated = _allocated(found.process)
        figure = f"{allocated / 2**20:.0f} MB allocated"
        yield check("The allocator's gauges are read", allocated > 400 << 20, figure)
        lines = [each.where for each in (found.snapshot.sites if found.snapshot else ())]
        yield check(
            "A snapshot has the line", any("leaking" in each for each in lines), str(lines[:3])
        )
        yield check("The history is off again", not job.ask("history"), "")
    else:
        yield skip("A snapshot has the line", "needs a GPU")
    yield lab.exits(job)


@experiment
def profiler_first(lab):
    job = lab.job("eager")
    yield _own_sessions(lab, job, "torch.profiler, once", 1)
    yield lab.recorded("Two captures after it", [lab.capture(job, active_iters=3) for _ in "ab"])
    yield lab.exits(job)


@experiment
def capture_first(lab):
    job = lab.job("eager")
    yield lab.recorded("A capture", [lab.capture(job, active_iters=3)])
    yield _own_sessions(lab, job, "torch.profiler, five times after it", 5)
    stages = job.stderr.count("STAGE:")
    yield check("Kineto logs no more for them than it would have", not stages, f"{stages} stages")
    yield lab.exits(job)


@experiment
def cpu_first(lab):
    job = lab.job("eager")
    first = lab.capture(job, active_iters=3, activities=("cpu",))
    if lab.on_gpu:
        kernels = lab.count_work(first)
        passed = first.state is State.COMPLETE and not kernels
        figure = f"{kernels} kernels; {outcome(first)}"
        yield check("--activities cpu: complete, with no kernels", passed, figure)
    else:
        yield lab.recorded("--activities cpu", [first])
    yield lab.recorded("The default after it", [lab.capture(job, active_iters=3)])
    yield lab.exits(job)


@experiment
def eager(lab):
    yield from _repeated_captures(lab, lab.job("eager"))


@experiment
def fsdp2(lab):
    [job] = lab.ranks("fsdp2", count=1)
    yield from _repeated_captures(lab, job)


@experiment
def reduce_overhead(lab):
    job = lab.job("compiled")
    yield from _repeated_captures(lab, job, uses_graphs=True)


@experiment
def graph_each_step(lab):
    job = lab.job("new_graphs")
    # Every other step ends inside a graph capture. Windows of both parities meet that at each edge.
    captures = [lab.capture(job, active_iters=steps) for steps in (1, 2, 3, 4)]
    yield lab.recorded("Four captures", captures)
    yield _graphs_ran(job)
    yield lab.exits(job)


@experiment
def graph_replay(lab):
    job = lab.job("replays")
    yield lab.recorded("--duration 1s", [lab.capture(job, duration_s=1)])
    yield _graphs_ran(job)
    yield lab.exits(job)


@experiment
def idle(lab):
    """The events that are always on, against what Kineto then records of the same job."""
    for pause_ms in (0, 5, 30) if lab.on_gpu else ():
        job = lab.job("paced", str(pause_ms))
        eventually(lambda job=job: _IDLE in _gauges(lab, job))
        lab.step_times(job, 20 if lab.simulated else 150)
        estimate = _gauges(lab, job)[_IDLE]
        [rank] = lab.site.client.summary(lab.capture(job, active_iters=20).id).ranks
        truth = rank.device.idle_us / rank.device.span_us
        yield lab.timed(
            f"With a pause of {pause_ms} ms, the idle share is within 5 points",
            abs(estimate - truth) <= 0.05,
            f"{estimate:.0%}, and {truth:.0%} by Kineto",
        )
        job.kill()
    jobs = [lab.site.job("gpu_experiments.seeded", lab.device, agent=on) for on in (True, False)]
    prints = [job.expect("fingerprint") for job in jobs]
    yield check("The weights are the same as with no agent", len({*prints}) == 1, prints[0][:16])


@experiment
def graph_on_a_thread(lab):
    name = "The events spoil no graph that another thread captures"
    if not lab.on_gpu:
        yield skip(name, "needs a GPU")
        yield lab.exits(lab.job("eager"))
        return
    job = lab.job("graphs_on_a_thread")
    eventually(lambda: _IDLE in _gauges(lab, job))
    before, _ = job.ask("graphs")
    eventually(lambda: (now := job.ask("graphs"))[0] > before + 20 or not now[1])
    count, is_alive = job.ask("graphs")
    yield check(name, is_alive, f"{count - before} graphs {job.stderr[-200:]}")


@experiment
def memory(lab):
    job = lab.job("many_launches")
    # The first capture loads CUPTI, whose own memory is not what a budget is about.
    yield lab.recorded("A short capture", [lab.capture(job, active_iters=1)])
    process = psutil.Process(job.pid)
    sizes = [process.memory_info().rss]
    capture = lab.trigger(
        job,
        scopes=("user",),
        wait=2000,
        active_iters=2,
        repeat=3,
        max_memory_bytes=_BUDGET_BYTES,
        timeout_s=60,
    )

    def measure():
        sizes.append(process.memory_info().rss)
        return lab.site.client.capture(capture.id).state.final

    eventually(measure)
    growth, capture = max(sizes) - sizes[0], lab.wait(capture)
    yield check(
        "The job grows by at most --max-memory 200MB",
        growth <= _BUDGET_BYTES,
        f"{growth / 1e6:.0f} MB at the peak",
    )
    ended = capture.targets[0].reason_code == reasons.MEMORY_BUDGET
    passed = capture.state is State.COMPLETE or ended
    yield check("It completes, or says that it hit the budget", passed, outcome(capture))
    yield lab.exits(job)


def _gauges(lab, job):
    [process] = lab.site.client.processes(job.pid)
    return {gauge.name: gauge.value for gauge in process.gauges}


def _allocated(process):
    return {gauge.name: gauge.value for gauge in process.gauges}.get("device_allocated_bytes", 0)


def _same_contexts(name, jobs, before):
    after = [job.ask("contexts") for job in jobs]
    return check(name, after == before, f"GPUs with a context, by rank: {before}, then {after}")


def _own_sessions(lab, job, subject, sessions):
    counts = job.ask(f"profile {sessions}")
    return check(f"{subject}: {lab.work}", all(counts), f"{listed(counts)} {lab.work}")


def _graphs_ran(job):
    launched, ran = job.ask("replays")
    return check("Every graph ran", ran == launched > 0, f"{ran} of {launched} replays")


def _repeated_captures(lab, job, uses_graphs=False):
    steps = _PACE_STEPS // 10 if lab.simulated else _PACE_STEPS  # its times are only reported
    before = lab.step_times(job, steps)
    captures, longest = [], []
    for _ in range(5):
        job.ask("times")
        captures.append(lab.capture(job, active_iters=5))
        longest.append(max(job.ask("times")))
    yield lab.recorded("Five captures", captures)
    if uses_graphs:
        yield _graph_launches(lab, captures[-1])

    # A recorded step may take twice a usual one. Any more is a pause that profd must own up to.
    pauses = [capture.targets[0].pause_ms for capture in captures]
    step, pause = max(zip(longest, pauses, strict=True), key=lambda pair: pair[0] - pair[1])
    yield lab.timed(
        "pause_ms accounts for the longest step",
        step <= pause + 2 * median(before) + _JITTER_MS,
        f"{step:.1f} ms, with pause_ms {pause:.1f}",
    )
    usual, afterwards = median(before), median(lab.step_times(job, steps))
    yield lab.timed(
        f"Steps afterwards take at most {_MAX_PACE_AFTERWARDS}× as long",
        afterwards <= _MAX_PACE_AFTERWARDS * usual,
        f"{afterwards / usual:.2f}×: {usual:.2f} ms, then {afterwards:.2f} ms",
    )

    capture = lab.site.reach(lab.trigger(job, until_stopped=True), State.RECORDING, steps=2)
    yield lab.exits(job, "The job exits cleanly during a capture")
    capture = lab.wait(capture)
    count = lab.count_work(capture)
    passed = count and capture.targets[0].reason_code == reasons.PROCESS_EXITED
    yield check("That capture is kept", passed, f"{count} {lab.work}; {outcome(capture)}")


def _graph_launches(lab, capture):
    name = "The steps replay CUDA graphs"
    if not lab.on_gpu:
        return skip(name, "needs a GPU")
    calls = lab.site.trace(capture).spans(Kind.LAUNCH) if capture.state.has_result else ()
    count = sum("GraphLaunch" in call.name for call in calls)
    return check(name, count, f"{count} graph launches")


def main(name, device):
    site = Site()
    try:
        for row in EXPERIMENTS[name](Lab(site, device)):
            print(json.dumps(row), flush=True)
    except Exception as error:
        traceback.print_exception(error, limit=0)
        for job in site.jobs:
            if job.process.poll() and not job.process.stdin.closed:
                print(f"A job ended with {job.process.poll()}:", job.stderr[-250:], file=sys.stderr)
        return 1
    finally:
        site.close()
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
