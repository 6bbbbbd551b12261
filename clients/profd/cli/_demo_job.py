"""The job that `profctl demo` runs. It does not import profd, and has three ordinary mistakes."""

import gc
import select
import sys
import time
import timeit

import torch
from torch import nn
from torch.utils.data import DataLoader

BATCH = 32
# The two waits follow the machine's speed, so that no mistake hides the others.
WAIT_S = 1.6 * min(timeit.repeat(gc.collect, number=1, repeat=3))


def read_image() -> torch.Tensor:
    time.sleep(1.5 * WAIT_S / BATCH)  # a read from network storage
    return torch.rand(3, 32, 32)


class Images:
    def __len__(self) -> int:
        return 50_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return read_image(), index % 10


def upload_metrics(loss: float) -> None:
    time.sleep(1.5 * WAIT_S)  # a request to a server


def free_memory() -> None:
    gc.collect()


def train() -> None:
    torch.set_num_threads(1)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 6 * 6, 10)),
    )
    optimizer = torch.optim.AdamW(model.parameters())
    steps = 0
    while True:
        for inputs, targets in DataLoader(Images(), BATCH):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs), targets)
            loss.backward()
            optimizer.step()
            upload_metrics(loss.item())
            free_memory()
            if (steps := steps + 1) == 5:
                print("training", flush=True)
            if select.select([sys.stdin], [], [], 0)[0]:
                return


if __name__ == "__main__":
    train()
