"""Forks four-rank jobs with one seeded fault. Reads `start SEED`, `dump DIR` and `stop`.

They run on gloo, or with `--nccl` on the simulator.
"""

import ctypes
import gc
import json
import mmap
import os
import pickle
import queue
import random
import resource
import select
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import namedtuple
from datetime import timedelta
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from types import MappingProxyType

import torch._dynamo  # the first optimizer would import it again in every rank
import torch.distributed as dist

NCCL = "--nccl" in sys.argv
DEVICE = "cuda" if NCCL else "cpu"
WORLD = (0, 1, 2, 3)
KINDS = ("absent", "different_collective", "different_sizes", "cycle", "dead")
TIMEOUT, QUIET_S, LIFETIME_S = timedelta(seconds=120), 1.5, 170
HANGS = (*KINDS[:-1], "device_stopped")
SHORT_TIMEOUT = timedelta(seconds=8)
WARM_UP_STEPS = 50  # a forked rank's CUDA events begin within a second of its first step
FIRED = len(WORLD)  # the shared memory holds a progress counter for each rank, then this flag
# One exchange of a step, run every `period` steps. A `background` one is awaited as the step ends.
Phase = namedtuple("Phase", "function ranks background period", defaults=(False, 1))
ABSENCES = {
    "sleeps": partial(time.sleep, LIFETIME_S),
    "empty queue": queue.Queue().get,
    "own lock": threading.Lock().acquire,
    "holds the GIL": partial(ctypes.PyDLL(None).sleep, LIFETIME_S),
    "SIGSTOP": partial(signal.raise_signal, signal.SIGSTOP),
}
DEATHS = {
    "SIGKILL": partial(signal.raise_signal, signal.SIGKILL),
    "segfault": partial(ctypes.string_at, 0),
    "uncaught exception": partial(int, "corrupt label"),
    "os._exit": partial(os._exit, 3),
}
STOPS = {}
if NCCL:
    from tests.simulator import device

    KINDS += ("device_stopped", "timeout")
    DEATHS["device assert"] = device.fail_next_kernel
    DEATHS["CUDA OOM"] = partial(torch.empty, 1 << 40, device=DEVICE)
    STOPS["endless kernel"] = partial(torch.cuda._sleep, int(1.41e9 * LIFETIME_S))
    STOPS["frozen device"] = lambda: (torch.cuda.synchronize(), device.hold())


def values(size):
    return torch.ones(size, device=DEVICE)


def reduce_values(size, **options):
    return dist.all_reduce(values(size), **options)


def gather_shards(size, **options):
    shards = [values(size) for _ in range(options["group"].size())]
    return dist.all_gather(shards, values(size), **options)


def scatter_gradients(size, **options):
    shards = [values(size) for _ in range(options["group"].size())]
    return dist.reduce_scatter(values(size), shards, **options)


def route_tokens(size, **options):
    tokens = values(size * options["group"].size())
    return dist.all_to_all_single(torch.empty_like(tokens), tokens, **options)


def share_state(size, **options):
    return dist.broadcast(values(size), group_src=0, **options)


def await_checkpoint(size, **options):
    return dist.barrier(**options)


def run_pipeline(size, **options):
    for direction in (1, -1):  # activations go up the ranks, and gradients come back down
        if (source := dist.get_rank() - direction) in WORLD:
            dist.recv(values(size), source)
        if (target := dist.get_rank() + direction) in WORLD:
            dist.send(values(size), target)


def forward_backward(model):
    model(torch.randn(16, 64, device=DEVICE)).square().mean().backward()


def load_batch(fault):
    fault()
    while fault in ABSENCES.values():
        fault()


def program(rng):
    """The name of a healthy program and its phases, in the order that every rank follows."""
    a, b, c = (tuple(sorted(set(WORLD) - {left_out})) for left_out in rng.sample(WORLD, 3))
    rows, columns, overlap = [(0, 1), (2, 3)], [(0, 2), (1, 3)], rng.random() < 0.5
    programs = {
        "ddp": [(forward_backward, WORLD), (reduce_values, a), (share_state, WORLD, overlap)],
        "2x2": [(f, ranks) for f in (gather_shards, scatter_gradients) for ranks in rows]
        + [(reduce_values, ranks, overlap) for ranks in columns]
        + [(reduce_values, WORLD)],
        "triples": [(reduce_values, a), (gather_shards, b), (rng.choice(Plan.SIZED), c, overlap)],
        "pipeline": [(run_pipeline, WORLD), (reduce_values, (0, 3)), (reduce_values, WORLD)],
        "experts": [(gather_shards, WORLD, overlap), (route_tokens, a), (scatter_gradients, WORLD)],
    }
    name, period = rng.choice(list(programs)), rng.randint(3, 7)
    evaluation = [(gather_shards, b, False, period), (await_checkpoint, WORLD, False, period)]
    return name, [Phase(*phase) for phase in programs[name] + evaluation]


class Plan:
    """All that a seed decides. The fault comes at phase number `at` of `rank`'s step `step`."""

    SIZED = (reduce_values, gather_shards, scatter_gradients, route_tokens)
    CALLED = MappingProxyType({"absent": ABSENCES, "dead": DEATHS, "device_stopped": STOPS})

    def __init__(self, seed):
        rng = random.Random(seed)
        self.seed, self.kind, variant = seed, KINDS[seed % len(KINDS)], seed // len(KINDS)
        if times_out := self.kind == "timeout":  # NCCL's watchdog ends one of the hangs
            self.kind, variant = HANGS[variant % len(HANGS)], variant // len(HANGS)
        self.timeout = SHORT_TIMEOUT if times_out else TIMEOUT
        name, self.program = program(rng)
        self.varying, self.catching = rng.random() < 0.4, rng.random() < 0.5
        places = []
        while not places:  # some programs leave room for a cycle only in a step that evaluates
            self.step, self.rank = rng.choice([0] * 5 + [*range(3, 31)]), rng.choice(WORLD)
            phases = self.phases(self.rank, self.step)
            places = [i for i, pair in enumerate(pairwise([*phases, None])) if self.suits(*pair)]
        self.at, phase = rng.choice([(at, phases[at]) for at in places])
        if self.kind in self.CALLED:
            faults = list(self.CALLED[self.kind].items())
            how, self.fault = faults[variant % len(faults)]
            self.function, how = load_batch, f"{how} before"
        elif self.kind == "different_collective":
            # gloo makes reduce_scatter out of all_reduce, so those two can match each other.
            reductions = {reduce_values, scatter_gradients, forward_backward}
            alike = reductions if phase.function in reductions else {phase.function}
            others = [f for f in (*self.SIZED, share_state, await_checkpoint) if f not in alike]
            self.function, how = (other := rng.choice(others)), f"{other.__name__} instead of"
        elif self.kind == "different_sizes":
            self.function, self.scale = phase.function, (0.5, 2, 0.75, 1.25)[variant % 4]
            how = f"size x{self.scale} in"
        else:
            self.function, self.skips = phases[self.at + 1].function, variant % 2
            how = "skips" if self.skips else f"{self.function.__name__} ahead of"
        self.detail = f"{name}, step {self.step}: {how} {phase.function.__name__}{phase.ranks}"
        self.detail += ", errors caught" if self.catching else ", errors fatal"
        if NCCL:
            # The host runs ahead until it reads a loss. Only a network tells of a dead peer.
            self.reads_every, self.network = rng.choice((1, 1, 4)), rng.random() < 0.5
            self.catching &= self.kind != "dead"
            self.detail += f", reads every {self.reads_every}" + ", network" * self.network
            self.detail += ", times out" * times_out

    def phases(self, rank, step):
        return [p for p in self.program if rank in p.ranks and (step + 1) % p.period == 0]

    def suits(self, phase, following):
        """Whether this kind of fault, committed at `phase`, is sure to halt the job."""
        if self.kind == "cycle":  # a rank of both groups has to block in the first
            blocking = [p for p in (phase, following) if p and not p.background]
            groups = {p.ranks for p in blocking if p.function is not share_state}
            return len(groups) == 2 and len(set(phase.ranks) & set(following.ranks)) > 1
        if self.kind == "different_sizes":
            return phase.function in self.SIZED
        return self.kind != "different_collective" or phase.function is not run_pipeline

    def schedule(self, rank, step, progress):
        """Yields the (phase, size) pairs that a rank runs in a step, with the fault among them."""
        size = 64 * (random.Random(self.seed + step).randint(2, 12) if self.varying else 4)
        for at, phase in (phases := enumerate(self.phases(rank, step))):
            if (rank, step, at) != (self.rank, self.step, self.at):
                yield phase, size
                continue
            progress[FIRED] = 1
            if self.kind in self.CALLED:
                load_batch(self.fault)
                yield phase, size  # the host of a faulty device goes on
            elif self.kind == "different_collective":
                yield phase._replace(function=self.function), size
            elif self.kind == "different_sizes":
                yield phase, int(size * self.scale)
            elif not self.skips:
                yield from [(next(phases)[1], size), (phase, size)]


def serve_dumps(job, rank, groups):
    # gloo leaves pg_config empty, and torch's analyser cannot run without it: give the true groups.
    own = {ranks: g for ranks, g in groups.items() if rank in ranks}
    config = {g.group_name: {"desc": g.group_desc, "ranks": str([*r])} for r, g in own.items()}
    while folder := os.read(job.pipes[rank][0], 4096).decode():
        backend = ["nccl2"] * NCCL
        trace = pickle.loads(torch._C._distributed_c10d._dump_fr_trace(True, True, False, *backend))
        Path(folder, f"partial_{rank}").write_bytes(pickle.dumps(trace | {"pg_config": config}))
        Path(folder, f"partial_{rank}").rename(Path(folder, f"trace_{rank}"))


def train(plan, rank, groups, progress):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 8))
    model.to(DEVICE)
    if ddp := plan.program[0].function is forward_backward:
        model = torch.nn.parallel.DistributedDataParallel(model, init_sync=not NCCL)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(WARM_UP_STEPS if plan.kind == "device_stopped" else 0):
        values(1).item(), optimizer.step(), time.sleep(0.02)
    progress[rank] = 1
    while not all(progress[:FIRED]):  # a fault in the first step must not break a peer's set-up
        time.sleep(0.005)
    for step in count():
        optimizer.zero_grad()
        if not ddp:
            forward_backward(model)
        pending = []
        for phase, size in plan.schedule(rank, step, progress):
            if phase.function is forward_backward:
                forward_backward(model)
            elif work := phase.function(size, group=groups[phase.ranks], async_op=phase.background):
                pending.append(work)
            progress[rank] += 1
        for work in pending:
            work.wait()
        optimizer.step()
        if NCCL and step % plan.reads_every == 0:
            values(1).item()


def run_rank(job, rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="4", PROFD_JOB=f"fault-{job.plan.seed}")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
    signal.alarm(LIFETIME_S)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(2, 1)  # stdout carries the server's answers
    torch.set_num_threads(1)
    backend, options, timeout = "gloo", {}, job.plan.timeout
    if NCCL:
        os.environ["SIMCUDA_NETWORK"] = str(int(job.plan.network))
        torch.cuda.set_device(rank)
        backend, options = "nccl", {"device_id": torch.device("cuda", rank)}
    dist.init_process_group(backend, f"file://{job.folder}/store", timeout, 4, rank, **options)
    subgroups = sorted({phase.ranks for phase in job.plan.program} - {WORLD})
    groups = {WORLD: dist.group.WORLD} | {r: dist.new_group(list(r), timeout) for r in subgroups}
    threading.Thread(target=serve_dumps, args=(job, rank, groups), daemon=True).start()
    try:
        train(job.plan, rank, groups, job.progress)
    except RuntimeError:
        if not job.plan.catching:
            raise
        time.sleep(LIFETIME_S)


class Job:
    def __init__(self, seed):
        self.plan, self.server, self.pids, self.unreaped = Plan(seed), os.getpid(), [], set()
        self.folder, self.pipes = tempfile.mkdtemp(prefix="fault-"), [os.pipe() for _ in WORLD]
        self.progress = memoryview(mmap.mmap(-1, 8 * (FIRED + 1))).cast("q")
        self.end = time.monotonic() + LIFETIME_S  # a stopped rank does not act on its own alarm

    def start(self):
        for rank in WORLD:
            if not (pid := os.fork()):
                raise SystemExit(run_rank(self, rank))  # an exception leaves through the top level
            self.pids.append(pid)
            self.unreaped.add(rank)
        plan, seen, since, end = self.plan, None, 0, time.monotonic() + 60
        while (now := time.monotonic()) < end:
            if (state := (self.progress.tolist(), self.living())) != seen:
                seen, since = state, now
            dying = plan.kind == "dead" and plan.rank in self.unreaped
            if plan.timeout is SHORT_TIMEOUT and (dying := bool(self.unreaped)):
                self.end_like_torchrun()
            if self.progress[FIRED] and not dying and now - since > QUIET_S:
                fault = {"rank": plan.rank, "kind": plan.kind, "detail": plan.detail}
                return {"pids": self.pids, **fault, "function": plan.function.__name__}
            time.sleep(0.02)
        raise TimeoutError(f"seed {plan.seed} did not halt as planned: {plan.detail}")

    def end_like_torchrun(self):
        for rank in self.unreaped if len(self.unreaped) < len(WORLD) else ():
            os.kill(self.pids[rank], signal.SIGTERM)
            os.kill(self.pids[rank], signal.SIGCONT)

    def living(self):
        self.unreaped = {r for r in self.unreaped if not os.waitpid(self.pids[r], os.WNOHANG)[0]}
        return self.unreaped

    def dump(self, folder):
        Path(folder).mkdir(parents=True, exist_ok=True)
        for rank in self.living():
            os.write(self.pipes[rank][1], os.fsencode(folder))
        end, traces = time.monotonic() + 2, [Path(folder, f"trace_{r}") for r in self.living()]
        while time.monotonic() < end and not all(map(Path.exists, traces)):
            time.sleep(0.02)

    def stop(self):
        for rank in self.living():
            os.kill(self.pids[rank], signal.SIGKILL)
        while self.living():
            time.sleep(0.005)
        while self.pipes:
            for end in self.pipes.pop():
                os.close(end)
        shutil.rmtree(self.folder, ignore_errors=True)


def main():
    gc.freeze()  # or a rank that exits first spends its time collecting torch's own objects
    job, commands = None, os.fdopen(0, "rb", buffering=0)
    print("ready null", flush=True)
    try:
        while True:
            while job and job.living() and not select.select([commands], [], [], 0.05)[0]:
                if time.monotonic() > job.end:
                    job.stop()
            if not (line := commands.readline().decode()):
                return
            word, _, argument = line.strip().partition(" ")
            if job:
                job.dump(argument) if word == "dump" else job.stop()
            answer = (job := Job(int(argument))).start() if word == "start" else None
            print(word, json.dumps(answer), flush=True)
    finally:
        if job and job.server == os.getpid():
            job.stop()


if __name__ == "__main__":
    main()
