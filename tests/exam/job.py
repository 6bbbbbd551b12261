"""Runs one exam job: `python -m tests.exam.job MODULE NAME [--fixed] [--stay]`.

It prints its mean step in milliseconds, and then the share of that time for which its device
was busy. With --stay it then runs on, to be captured.
"""

import gc
import json
import os
import resource
import signal
import sys
import time
from importlib import import_module

from tests.exam.case import CASES
from tests.simulator import device

_LIFE_S = 90
_WARM_UP_STEPS = 3
_HOST_BYTES, _DEVICE_BYTES = 8 * 10**9, 20 * 10**9


def take_device(rank):
    import torch

    resource.setrlimit(resource.RLIMIT_DATA, (_HOST_BYTES, _HOST_BYTES))
    torch.cuda.set_device(rank)
    capacity = torch.cuda.get_device_properties(rank).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, _DEVICE_BYTES / capacity))
    if device.is_simulated():  # it has no cuDNN
        torch.backends.cudnn.enabled = False
        torch.backends.cuda.enable_cudnn_sdp(False)


def drained_clocks(on_device):
    """Once the device has caught up: the time, and how long a simulated one has worked, in s."""
    import torch

    if on_device:
        torch.cuda.synchronize()
    return time.perf_counter(), device.busy_ns() / 1e9 if device.is_simulated() else None


def timed_steps(step, case):
    """The mean step, and the device's busy share. Ranks agree on the end in every tenth step."""
    import torch

    # Agreeing over NCCL would drain the queue.
    hosts = None
    if case.on_device and case.ranks > 1:
        hosts = torch.distributed.new_group(backend="gloo")
    (began, busy_before), steps = drained_clocks(case.on_device), 0
    while True:
        step()
        steps += 1
        over = time.perf_counter() - began >= case.measure_s
        if torch.distributed.is_initialized():
            if steps % 10:
                continue
            torch.distributed.broadcast(flag := torch.tensor(int(over)), 0, hosts)
            over = bool(flag)
        if over:
            break
    ended, busy = drained_clocks(case.on_device)
    span = ended - began
    if busy is not None:
        return span / steps * 1e3, (busy - busy_before) / span
    # NVML's figure is of the last second at most.
    return span / steps * 1e3, torch.cuda.utilization() / 100 if case.on_device else None


def main(module, name, *flags):
    signal.alarm(_LIFE_S)
    gc.disable()  # only to import sooner
    import torch._dynamo

    gc.enable()
    import_module(module)
    case = CASES[name]
    rank = int(os.environ["RANK"]) if case.ranks > 1 else 0
    if case.on_device:
        take_device(rank)
    if case.ranks > 1:
        torch.distributed.init_process_group(
            "nccl" if case.on_device else "gloo",
            init_method=f"file://{os.environ['MEETING']}",
            rank=rank,
            world_size=case.ranks,
        )
    step = case.build() if case.healthy else case.build("--fixed" in flags)
    for _ in range(_WARM_UP_STEPS):
        step()
    step_ms, busy = timed_steps(step, case)
    print("ready", step_ms, flush=True)
    print("busy", json.dumps(busy), flush=True)
    while "--stay" in flags:
        step()
    os._exit(0)  # a job's helper threads need not end


if __name__ == "__main__":
    main(*sys.argv[1:])
