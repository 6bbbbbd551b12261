"""Jobs whose pace changes when they are told."""

import os
import time

import kit
import torch


def audit():
    time.sleep(0.015)


def work():
    time.sleep(0.02)


def _train(model, optimizer, steps, extra=()):
    for _ in steps:
        work()
        for function in extra:
            function()
        kit.train_step(model, optimizer)


def ddp():
    model, optimizer = kit.small()
    kit.join_ranks()
    extra = []
    steps = kit.together(kit.loop(pause=0, slow=lambda: extra.append(audit)))
    _train(torch.nn.parallel.DistributedDataParallel(model), optimizer, steps, extra)


def alone():
    _train(*kit.small(), kit.loop(pause=0))


def on_device():
    """The host launches the same kernels all along, and they grow."""
    kit.load_optimizers()
    model = torch.nn.Linear(2048, 2048, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    rows = [4096]
    for _ in kit.loop(pause=0, slow=lambda: rows.append(8192)):
        loss = model(torch.ones(rows[-1], 2048, device="cuda")).mean()
        loss.backward()
        optimizer.step()
        loss.item()


def fails_once(_secret):
    _train(*kit.small(), range(30))
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os._exit(1)


kit.main(globals())
