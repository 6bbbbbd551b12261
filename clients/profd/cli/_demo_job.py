"""The job that `profctl demo` runs. It does not import profd, and has three ordinary mistakes."""

import gc
import select
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


def normalize(image: torch.Tensor) -> torch.Tensor:
    pixels = [(value - 0.5) / 0.25 for value in image.flatten().tolist() * 4]
    return torch.tensor(pixels[: image.numel()]).view_as(image)


class Images(Dataset[tuple[torch.Tensor, int]]):  # type: ignore[misc]
    def __len__(self) -> int:
        return 50_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return normalize(torch.rand(3, 32, 32)), index % 10


def upload_metrics(loss: float) -> None:
    time.sleep(0.07)  # stands for a request to a server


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
        for inputs, targets in DataLoader(Images(), batch_size=64):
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
