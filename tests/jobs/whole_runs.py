"""Scripts that end by themselves, for `profctl profile`. None waits for profd unless it says so."""

import multiprocessing
import os
import signal
import time

import kit
import torch

from profd import agent

HELD_BYTES = 200 << 20


def prepare():
    held = torch.ones(HELD_BYTES, dtype=torch.uint8)  # gone before the first step
    del held
    time.sleep(0.5)


def warm_up():
    time.sleep(0.6)


def upload():
    time.sleep(0.08)


def save_checkpoint():
    time.sleep(0.5)


def _steps(count, work=upload):
    """With no optimizer, whose imports would give profd seconds to get ready."""
    values = torch.ones(8)
    for _ in range(count):
        values.add_(1)
        work()
        agent.step()


def short():
    prepare()
    kit.load_optimizers()
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(8):
        optimizer.zero_grad()
        model(torch.ones(4, 8)).sum().backward()
        upload()
        optimizer.step()
    save_checkpoint()
    print("done")


def quick():
    _steps(200, work=int)


def quick_child():
    child = multiprocessing.get_context("fork").Process(target=quick)
    child.start()
    child.join()


def warms_up():
    _steps(6, warm_up)
    _steps(14)


def until_told(device="cpu"):
    values = torch.ones(8, 8, device=device)
    for _ in kit.loop():
        (values @ values).sum().item()
        upload()
        agent.step()


def raises():
    _steps(8)
    raise ValueError("the loss is nan")


def is_killed():
    kit.say("ready")
    kit.command(None)
    _steps(8)
    os.kill(os.getpid(), signal.SIGKILL)


def ranks():
    torch.distributed.init_process_group("gloo")
    _steps(12, lambda: (upload(), torch.distributed.all_reduce(torch.ones(1))))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    kit.main(globals())
