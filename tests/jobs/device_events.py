"""CUDA jobs whose device waits for the host, or does not. They need the simulator."""

import os
import threading
import time
from contextlib import nullcontext

import kit
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.simulator import device

_WIDTH, _LAYERS = 2048, 6


def trainer(places=("cuda:1",)):
    """Its step takes the device about 20 ms, and the host a tenth of that."""
    kit.load_optimizers()
    layers = [nn.Linear(_WIDTH, _WIDTH, device=places[n % len(places)]) for n in range(_LAYERS)]
    optimizer = torch.optim.SGD([p for layer in layers for p in layer.parameters()], 1e-3)
    inputs = torch.ones(2560, _WIDTH, device=places[0])

    def step():
        optimizer.zero_grad()
        x = inputs
        for layer in layers:
            x = layer(x.to(layer.weight.device))
        (loss := x.mean()).backward()
        optimizer.step()
        return loss

    return step


def loop(**commands):
    def truth():
        return {"busy_s": device.busy_ns() / 1e9, "time": time.monotonic()}

    def calls():
        main = threading.get_native_id()
        return [[each.name, each.device, each.thread == main] for each in device.take_calls()]

    counts = {"contexts": device.contexts, "syncs": device.syncs}
    return kit.loop(0, 5, truth=truth, calls=calls, log=device.log_calls, **counts, **commands)


def post_metrics(seconds):
    time.sleep(seconds)


def waits(how):
    """After each step the host reads the loss, and then leaves the device idle for 40 ms."""
    torch.cuda.set_device(1)
    step = trainer(("cuda:1", "cuda:2") if how == "two devices" else ("cuda:1",))
    with torch.cuda.stream(torch.cuda.Stream()) if how == "own stream" else nullcontext():
        for _ in loop():
            step().item()
            post_metrics(0.04)


def replays():
    """Like `waits`, but with no operator and no optimizer."""
    from profd import agent

    torch.cuda.set_device(1)
    graph, x = torch.cuda.CUDAGraph(), torch.ones(4096, 4096, device="cuda")
    x @ x
    with torch.cuda.graph(graph):
        for _ in range(5):
            x @ x
    for _ in loop():
        graph.replay()
        torch.cuda.synchronize()
        post_metrics(0.04)
        agent.step()


def generates():
    """It takes no steps."""
    torch.cuda.set_device(1)
    x = torch.ones(2048, 2048, device="cuda")
    for _ in loop():
        for _ in range(40):
            y = x @ x
        y[0, 0].item()
        post_metrics(0.04)


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(0.01)
        return index


def runs_ahead():
    """The queue hides its loader, and it waits for the device only in every tenth step."""
    torch.cuda.set_device(1)
    device.slow_down(3)
    step, batches = trainer(), iter(DataLoader(Slow()))
    for number in loop(slow=lambda factor: device.slow_down(float(factor))):
        next(batches)
        loss = step()
        if number % 10 == 0:
            loss.item()


def data_parallel():
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(rank)
    store = torch.distributed.FileStore(os.environ["MEETING"], 2)
    torch.distributed.init_process_group("nccl", store=store, rank=rank, world_size=2)
    kit.load_optimizers()
    layers = nn.Sequential(*[nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS)]).cuda()
    model = nn.parallel.DistributedDataParallel(layers, init_sync=False)
    optimizer, state = torch.optim.SGD(model.parameters(), 1e-3), {"pause": 0}
    inputs = torch.ones(2560, _WIDTH, device="cuda")
    slow, pause = lambda f: device.slow_down(float(f)), lambda s: state.update(pause=float(s))
    for _ in loop(slow=slow, post=pause):
        optimizer.zero_grad()
        (loss := model(inputs).mean()).backward()
        optimizer.step()
        loss.item()
        post_metrics(state["pause"])


def with_stray_tensor():
    """As after `torch.load` with no `map_location`."""
    kept = torch.ones(8, device="cuda:0")
    torch.cuda.set_device(1)
    step = trainer()

    def profile():
        with torch.profiler.profile() as profiler:
            for _ in range(3):
                step()
        return sorted({event.name for event in profiler.events() if event.name.startswith("cuda")})

    def fail():
        device.fail_next_kernel()
        try:
            while True:
                step().item()
        except RuntimeError as error:
            return str(error).partition("\n")[0]

    for _ in loop(profile=profile, fail=fail):
        step()
    del kept


def compiles():
    """Its compiled function calls what the agent has probes in."""
    from torch._dynamo.utils import counters

    from profd import agent

    torch.cuda.set_device(1)
    x = torch.ones(64, device="cuda")

    @torch.compile(backend="eager")
    def work(x):
        y = x + 1
        torch.cuda.synchronize()
        torch.cuda.current_stream().synchronize()
        return y * 2

    def compilations():
        return [counters["frames"]["total"], sum(counters["graph_break"].values())]

    for _ in loop(compilations=compilations):
        work(x)
        time.sleep(0.005)
        agent.step()


if __name__ == "__main__":
    kit.main(globals())
