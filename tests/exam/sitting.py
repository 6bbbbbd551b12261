"""Runs an exam job under a default trigger, and marks the findings."""

import pkgutil
import re
import subprocess
import sys
import tempfile
from importlib import import_module
from typing import NamedTuple

from profd.client import Options
from profd.model import Selector
from tests.exam import device, jobs
from tests.exam.case import CASES
from tests.support.site import ROOT

MIN_GAIN, MIN_BUSY = 0.15, 0.9
"""What a device job's fix must save of its step, and how busy a healthy one must keep it."""


class Run(NamedTuple):
    step_ms: float
    """The job's own mean step."""
    capture_id: str | None
    busy: float | None
    """The share of the time for which the idlest device worked."""
    past_id: str | None = None
    """A capture of the steps before that one, as by `--last`."""


class Mark(NamedTuple):
    right: bool
    error: float | None = None
    """Between the predicted gain and the real one, as a share of the slow step."""
    flaw: str = ""
    """What is wrong with the job itself."""
    past_agrees: bool | None = None
    """Whether its past steps give the same first cause as the window, or none if it is healthy."""
    idle_error: float | None = None
    """The device's idle share in those steps, less the true one."""


def load_cases(on_device=False):
    package = device if on_device else jobs
    for module in pkgutil.iter_modules(package.__path__):
        import_module(f"{package.__name__}.{module.name}")
    return {name: case for name, case in CASES.items() if case.on_device == on_device}


def count_gpus():
    """Asks another process, so that this one holds no device."""
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def run(site, name, fixed=False, device_env=(), past=False):
    """Times the job, and captures it unless it is fixed."""
    case = CASES[name]
    command = [sys.executable, "-m", "tests.exam.job", case.build.__module__, name]
    command.append("--fixed" if fixed else "--stay")
    env = {**dict(device_env), **case.env, "MEETING": tempfile.mktemp(dir=site.root)}
    if case.on_device:
        env["TMPDIR"] = str(site.root)  # a killed loader leaves its sockets behind
        env["GLOO_SOCKET_IFNAME"] = env["NCCL_SOCKET_IFNAME"] = "lo"
    if case.ranks > 1:
        env["WORLD_SIZE"] = str(case.ranks)
    ranks = [
        site.start(command, env={**env, "RANK": str(rank)} if case.ranks > 1 else env, cwd=ROOT)
        for rank in range(case.ranks)
    ]
    try:
        step_ms = max(rank.expect("ready") for rank in ranks)
        shares = [rank.expect("busy") for rank in ranks]
        busy = None if None in shares else min(shares)
        if fixed:
            return Run(step_ms, None, busy)
        selector = Selector(pids=tuple(rank.pid for rank in ranks))
        past_id = capture(site, selector, Options(last_s=case.measure_s)) if past else None
        return Run(step_ms, capture(site, selector, Options()), busy, past_id)
    finally:
        for rank in ranks:
            rank.kill()
            site.jobs.remove(rank)


def capture(site, selector, options):
    return site.client.wait(site.client.trigger(selector, options).id).id


def flaw(case, slow_ms, fixed_ms, busy):
    """Why a device job, as it ran, is not what it claims to be. Empty if it is."""
    if case.healthy and busy is not None and busy < MIN_BUSY:
        return f"its device is busy for less than {MIN_BUSY:.0%} of the time"
    if case.on_device and not case.healthy and 1 - fixed_ms / slow_ms < MIN_GAIN:
        return f"its fix gains less than {MIN_GAIN:.0%}"
    return ""


def mark(case, findings, slow_ms=None, fixed_ms=None):
    if case.healthy or not findings:
        return Mark(case.healthy and not findings)
    first = findings[0]
    function = (first.where or "").partition(" (")[0].rpartition(".")[2]
    right = (
        (not case.where or function in case.where)
        and re.search(case.remedy, f"{first.headline} {first.advice}", re.IGNORECASE) is not None
        and case.rank in (None, first.rank)
    )
    if not (right and fixed_ms):
        return Mark(right)
    return Mark(right, abs(first.saves_ms - (slow_ms - fixed_ms)) / slow_ms)
