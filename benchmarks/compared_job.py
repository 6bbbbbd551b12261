"""A small training job, which `--extra` makes slower in one line. It prints its step's parts."""

import argparse
import time

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--kind", choices=("python", "operator", "sleep", "longer"), default="python")
parser.add_argument("--extra", type=int, default=0)
parser.add_argument("--steps", type=int, default=200_000)
parser.add_argument("--threads", type=int, default=torch.get_num_threads())
args = parser.parse_args()
torch.manual_seed(0)
torch.set_num_threads(args.threads)
model = nn.Sequential(
    nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 10)
)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
table = torch.ones(64, 64)


def tokenize(amount):
    return sum(i * i for i in range(100 * amount))


def audit(amount):
    if args.kind == "python":
        return sum(i % 7 for i in range(100 * amount))
    if args.kind == "operator":
        return [table @ table for _ in range(amount)]
    return time.sleep(amount * 1e-5)


usual, extra = [], []
for _ in range(args.steps):
    began = time.perf_counter()
    tokenize(500 + args.extra * (args.kind == "longer"))
    middle = time.perf_counter()
    if args.extra and args.kind != "longer":
        audit(args.extra)
    audited = time.perf_counter()
    inputs, labels = torch.randn(512, 256), torch.randint(10, (512,))
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
    share = args.extra / (500 + args.extra) * (args.kind == "longer")
    extra.append(audited - middle + share * (middle - began))
    usual.append(time.perf_counter() - began - extra[-1])
print(sorted(extra)[len(extra) // 2] / sorted(usual)[len(usual) // 2])
