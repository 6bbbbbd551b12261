"""What the jobs share: a tiny model, their limits, and their two signals to the runner."""

import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from tests.reports.case import CASES

WIDTH, STEP_S, WARM_STEPS, LIFE_S = 16, 0.04, 30, 120


def scratch(name):
    return Path(os.environ["SCRATCH"], name)


def at_fault():
    os.write(1, b"fault\n")


def end_step():
    time.sleep(STEP_S)
    os.write(1, b"step\n")


def new_batch(size=8):
    return torch.randn(size, WIDTH)


def new_model():
    return nn.Sequential(nn.Linear(WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))


class Trainer:
    def __init__(self, model=None):
        self.model = new_model() if model is None else model
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.001, momentum=0.9)

    def step(self, batch):
        self.optimizer.zero_grad()
        loss = self.model(batch).square().mean()
        loss.backward()
        self.optimizer.step()
        end_step()
        return loss.item()

    def fit(self, steps=WARM_STEPS):
        for _ in range(steps):
            self.step(new_batch())


def join_ranks():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    meeting = scratch("meeting").as_uri()
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=size)
    return rank


def prepare():
    """Cap this process and those that it forks, and return the job that the command names."""
    signal.alarm(LIFE_S)
    os.register_at_fork(after_in_child=lambda: signal.alarm(LIFE_S))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    torch.manual_seed(0)
    return CASES[sys.argv[1]].job
