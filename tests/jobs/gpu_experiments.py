"""The jobs of `make gpu`. Each takes its device first, and runs on "cpu" too as far as it can."""

import gc
import os
import resource
import sys
import threading
import time
from collections import deque
from datetime import timedelta

import kit
import torch
from torch import nn

from profd import agent
from tests.simulator import device as simulator

_WIDTH = 256
_MAX_GROWTH_KB = 4 << 20
# A simulator's times are not judged, so a job there leaves the cores to other tests.
_PAUSE_S = 0.01 if simulator.is_simulated() else 0


def loop(pause=_PAUSE_S, ready_after=10, **commands):
    """`kit.loop`, which also times the steps, and ends the job if its memory runs away."""
    times = deque(maxlen=1_000_000)

    def take_times():
        taken = list(times)
        times.clear()
        return taken

    def peak_kb():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    cap_kb = None
    for step in kit.loop(pause, ready_after, times=take_times, contexts=contexts, **commands):
        began = time.perf_counter()
        yield step
        times.append((time.perf_counter() - began) * 1e3)
        if step == ready_after - 1:
            gc.freeze()  # a full collection would pass for a pause of profd's
            cap_kb = peak_kb() + _MAX_GROWTH_KB
        elif cap_kb and peak_kb() > cap_kb:
            print("The job grew by over 4 GB.", file=sys.stderr, flush=True)
            os._exit(3)


def contexts():
    """The GPUs that this process has a context on. Asking makes none.

    nvidia-smi shows the same, but in a container it has other pids or lists no process.
    """
    return [
        gpu for gpu in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(gpu)
    ]


def network(device):
    """Small enough that launches set the pace, which is where a profiler costs the most."""
    kit.load_optimizers()
    torch.manual_seed(0)
    layers = [m for _ in range(6) for m in (nn.Linear(_WIDTH, _WIDTH), nn.GELU())]
    return nn.Sequential(*layers).to(device)


def trainer(model, device):
    """A function that takes one step, and its optimizer."""
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    inputs = torch.ones(8, _WIDTH, device=device)

    def step():
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return step, optimizer


def synchronize(device):
    if device == "cuda":
        torch.cuda.synchronize()


def own_gpu():
    """Ranks share a GPU if they must. NCCL allows that only between hosts, so each poses as one."""
    rank, gpus = int(os.environ["RANK"]), torch.cuda.device_count()
    if int(os.environ["WORLD_SIZE"]) > gpus:
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
    return f"cuda:{rank % gpus}"


def join_ranks(device):
    torch.distributed.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        init_method=f"file://{os.environ['MEETING']}",
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=timedelta(seconds=60),
    )


def record_graph(device, work):
    """Record `work` as a CUDA graph, and return what replays it. The CPU can only run it again."""
    if device != "cuda":
        return work
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


class Replays:
    """Counts the graphs that the host launched, and on the device those that ran.

    The simulator computes no values, so there it is asked how many ran.
    """

    def __init__(self, device):
        self.launched = 0
        self._ran = torch.zeros((), dtype=torch.int64, device=device)
        self._ran.add_(0)  # loads the kernel before any graph capture

    def count_run(self):
        self._ran.add_(1)

    def report(self):
        ran = int(self._ran)  # it waits for the device
        return self.launched, simulator.graphs_run() if simulator.is_simulated() else ran


def on_the_host(device):
    if device == "cuda":
        torch.cuda.init()
    model = network("cpu")
    # No backward pass and no optimizer: both look at the GPU's streams once CUDA is initialised.
    with torch.no_grad():
        for _ in loop(0.002):
            model(torch.ones(8, _WIDTH))
            agent.step()


def eager(device):
    step, _ = trainer(network(device), device)

    def profile_once():
        with torch.profiler.profile() as profiler:  # every activity that this build has
            step()
            synchronize(device)
        wanted = getattr(torch.autograd.DeviceType, device.upper())
        return sum(e.device_type == wanted and not e.is_user_annotation for e in profiler.events())

    def profile(sessions):
        return [profile_once() for _ in range(int(sessions))]

    for _ in loop(profile=profile):
        step()


def paced(device, pause_ms):
    """Its kernels take milliseconds. After each step it reads the loss, and then pauses."""
    width = 2048 if device == "cuda" else 64
    kit.load_optimizers()
    model = nn.Sequential(*[nn.Linear(width, width) for _ in range(8)]).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    inputs = torch.ones(2 * width, width, device=device)
    for _ in loop(0):
        optimizer.zero_grad()
        (loss := model(inputs).mean()).backward()
        optimizer.step()
        if float(pause_ms):
            loss.item()
            time.sleep(float(pause_ms) / 1e3)


def seeded(device):
    """Says the fingerprint of its weights after 3 s or more of steps with dropout."""
    model = nn.Sequential(network(device), nn.Dropout(0.1))
    step, _ = trainer(model, device)
    for _ in range(300):
        step()
        time.sleep(0.01)
    kit.say("ready")
    kit.say("fingerprint", kit.fingerprint(model.cpu()))


def graphs_on_a_thread(device):
    """Another thread is nearly always inside a graph capture, in the strictest mode."""
    values, made = torch.ones(64, device=device), []

    def capture():
        with torch.cuda.stream(torch.cuda.Stream()):
            while True:
                (graph := torch.cuda.CUDAGraph()).capture_begin()
                values.add_(1)
                time.sleep(0.05)
                graph.capture_end()
                made.append(None)

    for _ in range(2):  # loads the kernels, and leaves a block in the allocator
        (values + 1).add_(1)
    thread = threading.Thread(target=capture, daemon=True)
    thread.start()
    for _ in loop(0.005, graphs=lambda: [len(made), thread.is_alive()]):
        for _ in range(20):
            values + 1
        agent.step()


def ddp(device, placement):
    place = own_gpu() if device == "cuda" else device
    if device == "cuda" and placement == "with set_device":
        torch.cuda.set_device(place)
    join_ranks(device)
    step, _ = trainer(nn.parallel.DistributedDataParallel(network(place)), place)
    for _ in loop(0.002, stall=lambda: kit.stall(50)):
        step()


def leaking(device):
    step, _ = trainer(network(device), device)
    kept = []
    has_history = getattr(torch._C, "_cuda_isHistoryEnabled", bool)
    for _ in loop(0.02, history=has_history):
        step()
        kept.append(torch.ones(1 << 18, device=device))
        assert len(kept) < 3000


def fsdp2(device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if device == "cuda":
        torch.cuda.set_device(own_gpu())
    join_ranks(device)
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    model = network(device)
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh)
    step, _ = trainer(model, device)
    for _ in loop():
        step()


def compiled(device):
    # Inductor makes no graphs for the CPU, and would need a C++ compiler there.
    options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
    step, _ = trainer(torch.compile(network(device), **options), device)
    for _ in loop():
        torch.compiler.cudagraph_mark_step_begin()
        step()


def new_graphs(device):
    """Takes one eager step, and then one more inside a graph capture."""
    step, optimizer = trainer(network(device), device)
    counts = Replays(device)

    def update():
        optimizer.step()  # SGD keeps no state on the host, so a graph can hold it
        counts.count_run()

    for _ in loop(replays=counts.report):
        step()
        replay = record_graph(device, update)
        replay()
        counts.launched += 1
        synchronize(device)  # before the graph and the gradients that it reads are freed


def replays(device):
    """Warms up with eager steps, and from then on calls nothing that the agent has a hook in."""
    step, _ = trainer(network(device), device)
    for _ in range(5):
        step()
    counts = Replays(device)
    replay = record_graph(device, counts.count_run)
    for _ in loop(0.002, replays=counts.report):
        replay()
        counts.launched += 1


def many_launches(device):
    """300 kernels a step, of which `--scopes user` records no operator."""
    kit.load_optimizers()
    weight = nn.Parameter(torch.zeros(64, device=device))
    weight.grad = torch.zeros_like(weight)
    optimizer, total = torch.optim.SGD([weight], 1e-3), torch.zeros(64, device=device)
    for _ in loop(0):
        for _ in range(300):
            total.add_(total)
        optimizer.step()


if __name__ == "__main__":
    kit.main(globals())
