"""Starts the jobs of tests/jobs/leaks.py, and knows the truth about each."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import linear_regression

from tests.support.site import JOBS, eventually

BYTES_PER_STEP = 128 << 10
LEAKS = {
    "graphs": ("graph", "self.history"),
    "tensors": ("container", "outputs"),
    "views": ("container", "firsts"),
    "exceptions": ("container", "errors"),
    "arrays": ("container", "Evaluator.predictions['logits']"),
    "objects": ("container", "log"),
    "cache": ("container", "positions"),
    "concatenated": ("buffer", "self.features"),
    "running_total": ("graph", "total"),
    "average": ("graph", "means['loss']"),
    "tensor_hooks": ("container", "model.0.weight._backward_hooks"),
    "cycles": ("cycles", "Node"),
    "hooks": ("container", "model.1._forward_hooks"),
    "worker_cache": ("container", "self.decoded"),
    "copy_on_write": ("copy_on_write", "self.texts"),
    "repeated": ("container", "again"),
    "lagging": ("container", "behind"),
    "native": ("unknown", ""),
}
STEADY = ("plain", "small_log", "window", "filling_window", "bounded_cache", "own_lru", "warm_up")
STEADY += ("sawtooth", "collected_cycles", "varying_shapes", "epochs", "mapped_file")
STEADY += ("filling_cache", "replay_buffer")


def start(site, names, steps=420, module="leaks"):
    """Their pids by name, once each has taken this many steps."""
    site.client.info()
    server = site.job(f"{module}.several", *names, ready=False)
    pids = dict(server.expect("started") for _ in names)

    def are_ready():
        return {p.pid for p in site.client.processes() if p.step >= steps} >= set(pids.values())

    eventually(are_ready)
    return server, pids


def true_rate(site, name, pid):
    """What a holder keeps. A graph cannot be weighed, so its rate is all that it costs the job.

    That includes the gaps that malloc leaves between the blocks, which can be half as much again.
    """
    if name in STEADY or LEAKS[name][0] != "graph":
        return BYTES_PER_STEP
    [history] = site.client.steps(pid, first_step=100)
    numbers = [step.step for step in history.steps]
    return linear_regression(numbers, [step.memory_bytes for step in history.steps]).slope


def explained(site, pids, **options):
    look = partial(site.client.memory, **options)
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(pids, pool.map(look, pids.values()), strict=True))


def line_of(name, module="leaks"):
    """The line that has the job's name as its comment."""
    lines = (JOBS / f"{module}.py").read_text().splitlines()
    return next((at for at, line in enumerate(lines, 1) if line.endswith(f"  # {name}")), None)
