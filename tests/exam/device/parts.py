"""Models, data and training steps that the device's jobs share."""

import itertools
import os
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset

from tests.exam.jobs.parts import VOCABULARY, descend

WIDTH = int(os.environ.get("EXAM_WIDTH", 1024))
WAITS = r"sync|wait|block|stall|drain|\.item|read\w* .{0,30}back|non_blocking"
"""Matches a finding which says that the host stops for the device."""


class Block(nn.Module):
    def __init__(self, width, norm=nn.LayerNorm, activation=nn.GELU):
        super().__init__()
        self.first, self.second = norm(width), norm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), activation(), nn.Linear(4 * width, width)
        )

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(self.second(x))


def network(depth=4, width=WIDTH, block=Block, **options):
    """By default a step of it takes the simulator 37 ms, and the host a quarter of that."""
    with torch.device("cuda"):
        return nn.Sequential(*[block(width, **options) for _ in range(depth)])


def language_network(depth=4):
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH, device="cuda"), network(depth))


class TableNetwork(nn.Module):
    """Learns a vector for each column of a table, so it has many small parameters."""

    def __init__(self, columns=512):
        super().__init__()
        self.columns = nn.ParameterList(torch.randn(WIDTH, device="cuda") for _ in range(columns))
        self.blocks = network(2)

    def forward(self, x):
        return self.blocks(x + torch.stack(list(self.columns.parameters())))


def data_parallel(model):
    """The first sync compares shapes by collectives, whose values the simulator lacks."""
    return DistributedDataParallel(model, init_sync=False)


def batch(size=16, length=512, width=WIDTH):
    return torch.randn(size, length, width, device="cuda")


def token_batch(size=16, length=512):
    return torch.randint(1, VOCABULARY, (size, length))


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def mixed_precision(enabled=True):
    return torch.autocast("cuda", torch.bfloat16, enabled=enabled)


def trainer(model, optimizer=None, criterion=torch.mean, mixed=True):
    optimizer = optimizer or adamw(model)

    def train_step(x):
        with mixed_precision(mixed):
            loss = criterion(model(x))
        descend(optimizer, loss)
        return loss.detach()

    return train_step


def training(model, x, after=None, every=1, **options):
    """The step of a job that trains on `x`, and passes the loss of some steps to `after`."""
    train, count = trainer(model, **options), itertools.count(1)

    def step():
        loss = train(x)
        if after and next(count) % every == 0:
            after(loss)

    return step


def training_on_tokens(data):
    """The step of a job that trains on an iterator of batches in the host's memory."""
    train = trainer(language_network())

    def step():
        return train(next(data).cuda(non_blocking=True))

    return step


def compute(ms):
    """Python work that takes equally long on a fast host and a slow one."""
    end = time.perf_counter() + ms / 1e3
    while time.perf_counter() < end:
        sum(range(2000))


class Samples(Dataset):
    def __init__(self, read, size=10**6):
        self.read, self.size = read, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.read()
        return torch.ones(512, dtype=torch.long)


def tokenized_batches(ms=20):
    """Pinned batches that the calling thread takes this long to make."""
    while True:
        compute(ms)
        yield token_batch().pin_memory()
