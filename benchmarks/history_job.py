"""A small training job. It becomes 10% slower in one line, or runs as many light ranks."""

import argparse
import os
import time

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--kind", choices=("python", "operator", "sleep"))
parser.add_argument("--after", type=float, default=float("inf"))
parser.add_argument("--seconds", type=float, required=True)
parser.add_argument("--ranks", type=int, default=0)
args = parser.parse_args()
torch.set_num_threads(1)
width = 8 if args.ranks else 512
model = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width), nn.GELU())
optimizer = torch.optim.SGD(model.parameters(), 0.01)
table = torch.ones(64, 64)


def step():
    sum(i * i for i in range(40 * width))
    optimizer.zero_grad()
    model(torch.randn(256, width)).mean().backward()
    optimizer.step()


def audit(seconds):
    """It goes by the thread's own clock, so a busy machine stretches it as it does the step."""
    end = time.thread_time() + seconds
    if args.kind == "sleep":
        time.sleep(seconds)
    while args.kind != "sleep" and time.thread_time() < end:
        _ = table @ table if args.kind == "operator" else sum(range(1000))


def train():
    began, lengths, extra = time.time(), [], 0.0
    while time.time() - began < args.seconds:
        start = time.thread_time()
        step()
        if args.ranks:
            time.sleep(0.1)
        elif extra:
            audit(extra)
        elif time.time() - began < args.after:
            lengths.append(time.thread_time() - start)
        else:
            extra = 0.1 * sum(lengths[len(lengths) // 2 :]) / (len(lengths) - len(lengths) // 2)
            print(time.time(), flush=True)


for rank in range(args.ranks):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(args.ranks), PROFD_JOB="many")
    if not os.fork():
        train()
        os._exit(0)
for _ in range(args.ranks):
    os.wait()
if not args.ranks:
    train()
