"""A job whose step does one thing, which `do NAME` chooses."""

import ctypes
import sys
import threading
import time
import tracemalloc
from functools import partial

import kit
import torch

from profd import agent


def burst():
    end = time.thread_time() + 0.001
    while time.thread_time() < end:
        pass


def nap():
    time.sleep(0.1)


def hold_gil():
    ctypes.PyDLL(None).usleep(100_000)


class Watching(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.add(function.__name__)
        return function(*args, **(kwargs or {}))


def phases():
    one, held, mode, intervals = torch.ones(1), threading.Lock(), "sleep", set()
    held.acquire()
    embedding, watching = torch.nn.Embedding(5, 2), Watching()
    tokens = (torch.arange(32) < torch.tensor([[4], [9], [2]])).long()

    def spin():
        while mode == "hog":
            pass

    def do(name):
        nonlocal mode
        mode = name
        if name == "hog":
            threading.Thread(target=spin).start()

    def bursts():
        for _ in range(20):
            burst()
            one.add_(1)
            intervals.add(sys.getswitchinterval())

    def watched():
        with watching:
            embedding(tokens)

    steps = {
        "bursts": bursts,
        "sleep": lambda: time.sleep(0.02),
        "lock": lambda: held.acquire(timeout=0.02),
        "hog": lambda: [time.sleep(0) for _ in range(10)],
        "watched": watched,
        "long": lambda: (nap(), one.add_(1), hold_gil()),
    }
    questions = {"intervals": lambda: list(intervals), "watched": lambda: list(watching.seen)}
    for _ in kit.loop(pause=0, do=do, **questions):
        steps[mode]()
        one.add_(1)
        agent.step()
    mode = "sleep"


def note(tag, module, arguments, output):
    pass


class Noter:
    def __call__(self, module, arguments):
        pass

    def __getattr__(self, name):
        raise SystemExit(f"the hook was asked for {name}")


def hooked():
    """`use NAME` leaves a debugging aid on."""
    model = torch.nn.Linear(2, 2)
    model.register_forward_pre_hook(Noter())
    for tag in range(5):
        model.register_forward_hook(partial(note, tag))

    def use(name):
        tracemalloc.start() if name == "tracemalloc" else tracemalloc.stop()
        sys.settrace((lambda *_: None) if name == "trace" else None)
        sys.setprofile((lambda *_: None) if name == "profile" else None)

    for _ in kit.loop(use=use):
        model(torch.ones(2))
        agent.step()


if __name__ == "__main__":
    kit.main(globals())
