"""Jobs that leak in different ways, and steady ones. Each ends by itself before it is large."""

import ctypes
import functools
import gc
import itertools
import os
import random
import resource
import sys
import tempfile
import threading
import time
import weakref
from collections import OrderedDict, defaultdict, deque

import kit
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

KB = 1024
CAP_KB = 1500 * KB


def train(each_step=lambda step, model: None, batches=None, model=None):
    """A step takes about 25 ms, mostly asleep, so that many jobs can run side by side."""
    model = model or nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters())
    batches = batches or itertools.repeat(None)
    for step, _ in zip(kit.loop(pause=0.025), batches, strict=False):
        optimizer.zero_grad()
        model(torch.ones(4, 64)).sum().backward()
        optimizer.step()
        each_step(step, model)
        if resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > CAP_KB:
            sys.exit("past its cap")


# Leaks. Each gains 128 KB a step.


class Meter:
    def __init__(self):
        self.history = []

    def record(self, step, model):
        loss = (torch.ones(32 * KB) * model[2].bias).sum()
        self.history.append(loss)  # graphs


def graphs():
    train(Meter().record)


outputs = []


def keep_output(step, model):
    outputs.append(torch.ones(32 * KB))  # tensors


def tensors():
    train(keep_output)


def decode():
    raw = np.ones(128 * KB, np.uint8)
    raise ValueError(len(raw))


def exceptions():
    errors = []

    def try_to_decode(step, model):
        try:
            decode()
        except ValueError as error:
            errors.append(error)  # exceptions

    train(try_to_decode)


def views():
    firsts = {}

    def keep_first(step, model):
        firsts[step] = torch.ones(32 * KB)[:1]  # views

    train(keep_first)


class Evaluator:
    predictions = defaultdict(list)  # noqa: RUF012

    def add(self, step, model):
        self.predictions["logits"].append(np.ones(16 * KB))  # arrays


def arrays():
    train(Evaluator().add)


def objects():
    log = []

    def note(step, model):
        log.append({"step": step, "scores": [at + 0.5 for at in range(3200)]})  # objects

    train(note)


@functools.cache  # cache
def positions(length):
    return torch.ones(32 * KB)


def cache():
    train(lambda step, model: positions(step))


class Bank:
    def __init__(self):
        self.features = torch.ones(2 * KB * KB)

    def extend(self, step, model):
        self.features = torch.cat([self.features, torch.ones(32 * KB)])  # concatenated


def concatenated():
    train(Bank().extend)


def running_total():
    model, total = nn.Linear(64, 1), torch.zeros(())
    optimizer = torch.optim.SGD(model.parameters())
    for step in kit.loop(pause=0.025):
        optimizer.step()
        total += (torch.ones(32 * KB) * model.bias).sum()  # running_total
        assert step < 8000


def average():
    means = {"loss": 0.0}

    def update(step, model):
        loss = (torch.ones(32 * KB) * model[2].bias).sum()
        means["loss"] = 0.9 * means["loss"] + 0.1 * loss  # average

    train(update)


def tensor_hooks():
    def add_hook(step, model):
        weight, mask = model[0].weight, torch.ones(32 * KB)
        weight.register_hook(lambda grad, mask=mask: None)  # tensor_hooks

    train(add_hook)


class Node:
    def __init__(self):
        self.value, self.root = torch.ones(32 * KB), self


def make_node(step, model):
    Node()  # cycles


def cycles():
    gc.disable()
    train(make_node)


def hooks():
    def add_hook(step, model):
        mask = torch.ones(32 * KB)
        model[1].register_forward_hook(lambda *_: None if mask is not None else 0)  # hooks

    train(add_hook)


class Caching(Dataset):
    def __init__(self):
        self.decoded = {}

    def __len__(self):
        return 8000

    def __getitem__(self, index):
        self.decoded[index] = bytes([index % 256]) * 128 * KB  # worker_cache
        return index


def worker_cache():
    """A test kills it. A worker that is handing over a tensor just then would print a traceback."""
    train(batches=DataLoader(Caching(), num_workers=1, collate_fn=list))


class Texts(Dataset):
    def __init__(self):
        self.texts = [f"{at:0463}" for at in range(500_000)]  # 512 bytes each

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        return len(self.texts[index])  # copy_on_write


def copy_on_write():
    train(batches=DataLoader(Texts(), batch_size=248, num_workers=1))


def endless():
    while True:
        yield torch.ones(32 * KB)


def repeated():
    again = itertools.cycle(endless())
    train(lambda step, model: next(again))  # repeated


def lagging():
    ahead, behind = itertools.tee(endless())
    train(lambda step, model: (next(ahead), step or next(behind)))  # lagging


def native():
    """With some garbage that explains nothing."""
    gc.disable()
    for _ in range(50):
        (cycle := []).append(cycle)
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    train(lambda step, model: ctypes.memset(libc.malloc(128 * KB), 1, 128 * KB))


# Steady jobs.


def plain():
    train()


def small_log():
    losses = []
    train(lambda step, model: losses.append(model[2].bias.item()))


def window():
    recent = deque(maxlen=100)
    train(lambda step, model: recent.append(torch.ones(32 * KB)))


def filling_window():
    recent = deque(maxlen=5000)
    train(lambda step, model: recent.append(torch.ones(32 * KB)))


def bounded_cache():
    lookup = functools.lru_cache(maxsize=64)(lambda key: torch.ones(64 * KB))
    train(lambda step, model: lookup(step))


def filling_cache():
    lookup = functools.lru_cache(maxsize=5000)(lambda key: torch.ones(32 * KB))
    train(lambda step, model: lookup(step))


def replay_buffer():
    ring = np.zeros((4000, 16 * KB))
    train(lambda step, model: ring[step % 4000].fill(1))


def own_lru():
    entries = OrderedDict()

    def use(step, model):
        entries[step] = np.ones(32 * KB)
        if len(entries) > 80:
            entries.popitem(last=False)

    train(use)


def warm_up():
    tables = []
    train(lambda step, model: step < 120 and tables.append(torch.ones(128 * KB)))


def sawtooth():
    epoch = []
    train(lambda step, model: epoch.append(torch.ones(64 * KB)) if step % 150 else epoch.clear())


def collected_cycles():
    train(lambda step, model: (Node(), step % 20 or gc.collect(1)))


def varying_shapes():
    train(lambda step, model: model(torch.ones(64 * (1 + step * 37 % 200), 64)).sum().backward())


def epochs():
    loader = DataLoader(torch.utils.data.Subset(Caching(), range(120)), num_workers=1)
    train(batches=itertools.chain.from_iterable(itertools.repeat(loader)))


def mapped_file():
    with open(__file__, "rb") as source, tempfile.TemporaryFile() as file:
        file.write(source.read().ljust(200 * KB * KB))
        data = np.memmap(file, mode="r")
        train(lambda step, model: data[step * 128 * KB :][: 128 * KB].sum())


# Others.


def sizes():
    """Tied weights, a frozen layer, and two parameters that are views of one storage."""
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    model[1].weight = model[0].weight
    model[2].requires_grad_(False)
    flat = torch.zeros(128)
    model[0].bias, model[3].bias = map(nn.Parameter, flat.chunk(2))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad])

    def total(tensors):
        found = (each.untyped_storage() for each in tensors if each is not None)
        return sum({each.data_ptr(): each.nbytes() for each in found}.values())

    def expected():
        return {
            "parameters": total(model.parameters()),
            "gradients": total(p.grad for p in model.parameters()),
            "optimizer": total(t for state in optimizer.state.values() for t in state.values()),
        }

    for _ in kit.loop(pause=0.01, expected=expected):
        optimizer.zero_grad()
        model(torch.ones(4, 64)).sum().backward()
        optimizer.step()


def touchy():
    """It notes any of its code that another thread runs, and any variable that outlives its use."""
    ran = []

    def spy(name, result=None):
        def method(*args, **kwargs):
            if threading.current_thread() is not threading.main_thread():
                ran.append(name)
            return result

        return method

    names = ("__len__", "__iter__", "__sizeof__", "__repr__", "__eq__", "__hash__", "__bool__")
    names += ("__getitem__", "__reversed__", "__getattribute__", "items", "__torch_function__")
    members = {name: spy(name) for name in names} | {"__class__": property(spy("__class__"))}
    meta = type("Meta", (type,), {name: spy(name, 0) for name in ("__hash__", "__eq__")})
    kinds = [
        meta("Odd", (base,), dict(members)) for base in (list, dict, set, deque, object, bytes)
    ]
    kinds.append(type("Hidden", (), {"__dict__": property(spy("__dict__"))}))
    loud = type("Loud", (torch.Tensor,), {"__torch_function__": classmethod(spy("function"))})
    odd, tensor = [kind() for kind in kinds], torch.ones(9).as_subclass(loud)
    exotic = [torch.ones(3).to_sparse(), torch.ones(3, device="meta"), torch.ones(3).to_mkldnn()]
    exotic += [torch._efficientzerotensor(1 << 24), torch.empty(1 << 23)]
    torch._C._set_throw_on_mutable_data_ptr(exotic[-1])
    growing, (model, optimizer) = kinds[0](), kit.small()
    held = torch.ones(3)
    reference = weakref.ref(held)

    for step in kit.loop(pause=0.01, ran=lambda: [ran, reference() is None, len(exotic)]):
        kit.train_step(model, optimizer)
        list.append(
            growing, (*(kind() for kind in kinds), tensor, odd, exotic, bytes(64 * KB) + b"1")
        )
        if os.path.exists("release"):
            held = None
        assert step < 8000


def large(blocks):
    """It leaks, has a heap of this many blocks, and notes its longest step."""
    model, optimizer = kit.small()
    gc.disable()
    records = [[] for _ in range(int(blocks) - sys.getallocatedblocks())]
    random.Random(0).shuffle(records)
    gc.unfreeze()
    gc.collect()
    pauses, last = [], time.monotonic()

    def longest():
        found = max(pauses)
        pauses.clear()
        return found

    for step in kit.loop(pause=0.002, longest=longest):
        kit.train_step(model, optimizer)
        (cycle := [bytes([step % 256]) * 8 * KB]).append(cycle)
        pauses.append(time.monotonic() - last)
        last = time.monotonic()
        assert step < 10**5 and records


def on_a_device(history):
    """Its agent believes in CUDA's allocator, with the second of two devices in use."""
    from profd.agent._process.pytorch import allocator

    def statistics(size):
        counters = {"all": {"current": size, "peak": size, "allocated": size}}
        return {"reserved_bytes": counters, "allocated_bytes": counters, "num_alloc_retries": 2}

    def snapshot():
        calls.append("snapshot")
        stack = [{"name": "forward", "filename": "model.py", "line": 7}]
        block = {"size": 4096, "state": "active_allocated", "frames": stack}
        return {"segments": [{"device": 1, "total_size": 4096, "blocks": [block]}]}

    fake, calls = allocator.ALLOCATOR, []
    fake.statistics, fake.capacity = lambda: [statistics(0), statistics(4096)], lambda _: 1 << 30
    fake.has_history, fake.record_stacks = lambda: history == "on", calls.append
    fake.snapshot, fake.is_in_use = snapshot, lambda: True
    model, optimizer = kit.small()
    for _ in kit.loop(pause=0.01, calls=lambda: calls):
        kit.train_step(model, optimizer)


def peak():
    def widen():
        return torch.ones(1024 * KB)

    def narrow():
        return torch.ones(128 * KB)

    train(lambda step, model: (narrow(), widen(), narrow()))


def several(*names):
    kit.fork_each(globals(), names)


if __name__ == "__main__":
    kit.main(globals())
