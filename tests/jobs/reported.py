"""A job with several planted causes, whose captures the tests open in a browser."""

import time

import kit
import torch
from torch import nn


def write_log():
    time.sleep(0.012)  # the planted line


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(700, 700)

    def forward(self, x):
        return self.wide(x).sum()


def train():
    kit.load_optimizers()
    model, batch = Net(), torch.randn(256, 700)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _ in kit.loop(pause=0):
        model(batch).backward()
        optimizer.step()
        write_log()


if __name__ == "__main__":
    kit.main(globals())
