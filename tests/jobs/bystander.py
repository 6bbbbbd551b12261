"""Jobs that would notice an agent in their warnings, tracebacks or variables."""

import gc
import sys
import traceback
import warnings

import kit
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, IterDataPipe

from profd import agent

LEVELS = range(1, 12)


def complain():
    """Warns of each place on the stack, and raises."""
    for level in LEVELS:
        warnings.warn(f"level {level}", stacklevel=level)
    raise ValueError("bad")


class Layer(nn.Module):
    def forward(self, x):
        complain()


class Samples(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        complain()


class Batches(Samples):
    def __getitems__(self, indices):
        complain()


class Stream(IterableDataset):
    def __iter__(self):
        yield complain()


class Pipe(IterDataPipe):
    def __iter__(self):
        yield 1
        complain()


class Failing(torch.optim.SGD):
    def step(self):
        complain()


def stale_iterator():
    first = iter(pipe := Pipe())
    next(first), next(iter(pipe)), next(first)


def scaled_update():
    weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu")
    scaler.scale(weight.sum()).backward()
    scaler.step(Failing([weight]))


def hook_in_backward():
    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(lambda gradient: complain())
    weight.sum().backward()


def update_in_backward():
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    weight.sum().backward()


def in_worker():
    """The trainer gets the worker's traceback as text. The worker prints its own warnings."""
    torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.2  # a collected iterator waits this long
    gc.collect()  # or the new worker would finalise the last one's iterator
    loader = DataLoader(Samples(), batch_size=2, num_workers=1, worker_init_fn=quieten)
    list(loader)


def quieten(worker):
    warnings.simplefilter("ignore")


PLACES = {
    "module": lambda: nn.Sequential(Layer())(0),
    "dataset": lambda: list(DataLoader(Samples())),
    "unbatched": lambda: list(DataLoader(Samples(), batch_size=None)),
    "batched": lambda: list(DataLoader(Batches())),
    "stream": lambda: list(DataLoader(Stream())),
    "collate": lambda: list(DataLoader([0], collate_fn=lambda batch: complain())),
    "pipe": lambda: list(DataLoader(Pipe().map(abs))),
    "stale pipe": stale_iterator,
    "scaler": scaled_update,
    "backward": hook_in_backward,
    "worker": in_worker,
}


def output_of(function):
    """What Python would print. Each warning comes only once, unless the registry forgets it."""
    shown = []
    warnings.showwarning = lambda text, kind, file, line, *_: shown.append([str(text), file, line])
    try:
        function()
    except Exception:
        return {"warnings": shown, "traceback": traceback.format_exc()}
    raise AssertionError("it has to raise")


def complains():
    """Reports its output from before it has an agent, and from any time after that."""
    model, optimizer = kit.small()
    hooked = torch.optim.SGD(model.parameters())
    sys.modules[torch.optim.Optimizer.__module__].register_optimizer_step_post_hook(
        lambda stepped, *_: stepped is hooked and complain()
    )
    places = {**PLACES, "optimizer hook": hooked.step}

    def report(mode):
        if mode == "anew":
            warnings.simplefilter("default")
        return {name: output_of(function) for name, function in places.items()}

    def start():
        agent.start()
        update_in_backward()

    for _ in kit.loop(report=report, start=start):
        kit.train_step(model, optimizer)


class Counting(nn.Module):
    """Keeps its `locals()`. It is called by `forward`, so a capture finds it only on the stack."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Identity()

    def forward(self):
        value = "before"
        saved = locals()
        value = "after"
        self.inner(value)
        return saved["value"]


def shares_variables():
    """Counts in a closure variable that the training loop also reads.

    The counting is in an audit hook, which runs inside a profile function too, as another thread
    or a signal handler would now and then.
    """
    model, optimizer = kit.small()
    counted, truth, changed = 0, [0], []

    def count(event, arguments):
        nonlocal counted
        counted += 1
        truth[0] += 1

    def log():
        """Reads its own frame, as some loggers read their caller's."""
        return sys._getframe().f_locals and counted

    sys.addaudithook(count)
    for _ in kit.loop(lost=lambda: [truth[0] - counted, changed]):
        log()
        if (value := Counting().forward()) != "before":
            changed.append(value)
        kit.train_step(model, optimizer)


if __name__ == "__main__":
    kit.main(globals())
