"""CUDA jobs that meet a fault when they are told to. They need the simulator."""

import os
import time
from datetime import timedelta

import kit
import torch
import torch.distributed as dist

from profd import agent
from tests.simulator import device

_CYCLES_PER_S = 1.41e9
kept = []


def read_next_shard():
    time.sleep(100)


def endless_kernel():
    torch.cuda._sleep(int(100 * _CYCLES_PER_S))


def long_queue():
    """A minute of work, in kernels of 0.4 s."""
    for _ in range(150):
        torch.cuda._sleep(int(0.4 * _CYCLES_PER_S))
        torch.ones(1, device="cuda")


def keep_activations():
    kept.append(torch.empty(1 << 30, dtype=torch.uint8, device="cuda"))
    time.sleep(0.08)


def trains(timeout_s="100", step_s="0.02"):
    """After `fault NAME`, it calls that function in each step. It is a rank if it has a RANK."""
    rank, faults = os.environ.get("RANK"), []
    torch.cuda.set_device(own := torch.device("cuda", int(rank or 0)))
    if rank is not None:
        store, timeout = dist.FileStore(os.environ["MEETING"], 2), timedelta(seconds=int(timeout_s))
        dist.init_process_group(
            "nccl", store=store, rank=int(rank), world_size=2, timeout=timeout, device_id=own
        )
    values = torch.ones(1 << 20, device=own)
    known = {**globals(), "failing_kernel": device.fail_next_kernel}
    for _ in kit.loop(float(step_s), fault=lambda name: faults.append(known[name])):
        loss = (values * 2).sum()
        for fault in faults:
            fault()
        if rank is not None:
            dist.all_reduce(loss)
        (loss / 2).item()
        agent.step()


def repeats_a_childs_error():
    """As `torch.multiprocessing.spawn` does. Counting the devices would start CUDA's driver."""
    torch._C._cuda_getDeviceCount = lambda: kit.say("counted") or 0
    for _ in kit.loop():
        agent.step()
    raise RuntimeError("Process 1 terminated with the following error: CUDA out of memory.")


if __name__ == "__main__":
    kit.main(globals())
