"""The jobs of `make device-soak`. Each takes a given number of steps, and says its CUDA calls."""

import os
import sys
import time
from collections import Counter

import gpu_experiments as jobs
import kit
import torch

from profd import agent
from tests.simulator import device

_OWN_DEVICE = 2  # so that a stray context on GPU 0 shows
_STALL_S = 4.5  # in which the daemon reads a rank's collectives and events


def join_ranks():
    rank, store = int(os.environ["RANK"]), torch.distributed.FileStore(os.environ["MEETING"], 2)
    torch.cuda.set_device(own := torch.device("cuda", _OWN_DEVICE + rank))
    torch.distributed.init_process_group("nccl", None, None, 2, rank, store, device_id=own)


def ddp():
    join_ranks()
    model = torch.nn.parallel.DistributedDataParallel(jobs.network("cuda"), init_sync=False)
    return jobs.trainer(model, "cuda")[0]


def fsdp2():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    join_ranks()
    mesh, model = init_device_mesh("cuda", (2,)), jobs.network("cuda")
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh)
    return jobs.trainer(model, "cuda")[0]


def new_graphs():
    """Each step also captures a graph, with an optimizer's step and a collective in it."""
    join_ranks()
    train, optimizer = jobs.trainer(jobs.network("cuda"), "cuda")
    total = torch.ones(8, device="cuda")

    def update():
        optimizer.step()
        torch.distributed.all_reduce(total)

    def step():
        train()
        torch.distributed.all_reduce(total)
        jobs.record_graph("cuda", update)()
        torch.cuda.synchronize()  # before the graph and the gradients that it reads are freed

    return step


def replays():
    torch.cuda.set_device(_OWN_DEVICE)
    model, inputs = jobs.network("cuda").requires_grad_(False), torch.ones(8, 256, device="cuda")
    model(inputs)
    replay = jobs.record_graph("cuda", lambda: model(inputs))
    return lambda: (replay(), time.sleep(0.005), agent.step())


def run(program, steps):
    step, probe = globals()[program](), torch.ones(1, device="cuda")
    device.log_calls()
    kit.say("ready")
    for number in range(int(steps)):
        if number == int(steps) // 2 and os.environ.get("RANK", "1") == "1":
            time.sleep(_STALL_S)
        step()
        if number % 5 == 0:
            probe.item()
    torch.cuda.synchronize()
    calls = Counter()
    for call in device.take_calls():
        calls[call.name] += call.times
    truth = (device.launches, device.syncs, device.contexts, device.graphs_run)
    kit.say("done", {"calls": calls, **{each.__name__: each() for each in truth}})
    sys.stdin.read()


if __name__ == "__main__":
    kit.main(globals())
