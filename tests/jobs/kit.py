"""What the test jobs share. `python MODULE.py FUNCTION ARGS...` runs one."""

import atexit
import faulthandler
import gc
import hashlib
import json
import os
import select
import signal
import sys
import time
from contextlib import contextmanager
from functools import cache
from itertools import count

import psutil


@contextmanager
def uncollected():
    """Collecting torch's own objects, as it loads and again at exit, is 40% of a short job."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


@atexit.register
def _let_triton_be_collected():
    """A CUDA build of torch imports it, and it reports frozen objects as leaks, on stderr."""
    if "triton" in sys.modules:
        gc.unfreeze()


with uncollected():
    import torch
    from torch import nn

script = torch.jit._script.script
"""torch 2.16 keeps TorchScript, but under private names only."""
_unread = b""


def say(word, value=None):
    os.write(1, f"{word} {json.dumps(value)}\n".encode())


def command(timeout=0.0):
    """The next line of stdin: "" if there is none yet, and None at its end."""
    global _unread
    if b"\n" not in _unread and select.select([0], [], [], timeout)[0]:
        data = os.read(0, 4096)
        if not data:
            return None
        _unread += data
    line, _, _unread = _unread.partition(b"\n")
    return line.decode()


def loop(pause=0.002, ready_after=3, **commands):
    """Yield step numbers until stdin ends. A command is answered with what its function returns."""
    for step in count():
        if step == ready_after:
            say("ready", os.getpid())
        if (line := command(pause) if step >= ready_after else "") is None:
            return
        if line:
            word, *arguments = line.split()
            say(word, {"step": lambda step=step: step, **commands}[word](*arguments))
        yield step


@cache
def load_optimizers():
    """The first optimizer imports as much again as torch did."""
    with uncollected():
        torch.optim.SGD([torch.zeros(1)])


def small():
    """A model and its optimizer. A step has two aten::addmm and one aten::mse_loss."""
    load_optimizers()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 1))
    return model, torch.optim.Adam(model.parameters())


def dense(layers=24):
    load_optimizers()
    torch.manual_seed(0)
    blocks = [m for _ in range(layers) for m in (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU())]
    model = nn.Sequential(*blocks)
    return model, torch.optim.AdamW(model.parameters())


def loss_of(model, width=8):
    output = model(torch.randn(4, width))
    return nn.functional.mse_loss(output, torch.ones_like(output))


def train_step(model, optimizer, width=8):
    optimizer.zero_grad()
    loss_of(model, width).backward()
    optimizer.step()


def fingerprint(model):
    """Of the weights and the random state, to the bit."""
    tensors = [*model.state_dict().values(), torch.get_rng_state()]
    return hashlib.sha256(b"".join(t.numpy().tobytes() for t in tensors)).hexdigest()


def resources():
    """Mapped files are left out of its memory: the kernel drops their pages when it likes."""
    me = psutil.Process()
    sizes = me.memory_info()
    return {"memory": sizes.rss - sizes.shared, "threads": me.num_threads(), "files": me.num_fds()}


def stall(seconds):
    """Stay in Python, taking no step."""
    say("stalled")
    end = time.monotonic() + float(seconds)
    while time.monotonic() < end and command(0.01) == "":
        pass


def shorten(limit):
    """Make one of the agent's long waits short."""
    module, _, name = limit.partition(":")
    setattr(sys.modules[module], name, 0.01)


def join_ranks(timeout_s=60):
    from datetime import timedelta

    torch.distributed.init_process_group(
        "gloo",
        init_method=f"file://{os.environ['MEETING']}",
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=timedelta(seconds=timeout_s),
    )


def together(steps):
    """Like `steps`, but every rank stops as soon as one does."""
    for step in steps:
        going = torch.ones(1)
        torch.distributed.all_reduce(going, torch.distributed.ReduceOp.MIN)
        if not going:
            break
        yield step
    else:
        torch.distributed.all_reduce(torch.zeros(1), torch.distributed.ReduceOp.MIN)
    time.sleep(0.3)  # gloo's thread needs the GIL to free that tensor, and tells nobody when it has


def fork_each(functions, names):
    """One job for each name, so that torch is imported once. Each says its name and pid."""
    load_optimizers()
    for name in names:
        if not os.fork():
            say("started", [name, os.getpid()])
            functions[name]()
            os._exit(0)
    for _ in names:
        os.wait()


def main(functions):
    faulthandler.enable()  # a crash then shows where it was
    functions[sys.argv[1]](*sys.argv[2:])
    if torch.distributed.is_initialized():
        # The model goes first. If DDP's reducer is the last to hold a gloo group, it joins gloo's
        # threads with the GIL held, and one that is freeing a tensor waits for that for ever.
        gc.collect()
        torch.distributed.destroy_process_group()


def answer(functions):
    """Like `main`, for a job that says what its function returns, and then waits to be ended."""
    faulthandler.enable()
    signal.alarm(180)  # it may spin on a simulated device, where nothing else would end it
    say("answer", functions[sys.argv[1]](*sys.argv[2:]))
    while command(60) is not None:
        pass
