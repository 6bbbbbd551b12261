"""A training script for `profctl compare`. Its options each change one thing."""

import argparse
import os
import sys
import time

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--audit", type=float, default=0)
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--rate", type=float, default=0.1)
parser.add_argument("--steps", type=int, default=10**9)
parser.add_argument("--seed", type=int)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--device", default="cpu")
parser.add_argument("--kernel-cycles", type=int, default=0)
parser.add_argument("--kernels", type=int, default=1)
parser.add_argument("--scaled", action="store_true")
args = parser.parse_args()
if args.seed is not None:
    torch.manual_seed(args.seed)


def audit():
    if os.environ.get("RANK", "1") == "1":
        time.sleep(args.audit)


model = torch.nn.Linear(4, 4).to(args.device)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), args.rate)
scaler = torch.amp.GradScaler(args.device, enabled=args.scaled)
data = torch.randn(64, 4).repeat(4000, 1)
loader = torch.utils.data.DataLoader(
    data, args.batch, num_workers=args.workers, pin_memory=args.device != "cpu"
)
began = time.monotonic()
for step, batch in enumerate(loader):
    if step == args.steps or time.monotonic() - began > 200:
        sys.exit()
    time.sleep(0.01)
    audit()
    for _ in range(args.kernels if args.kernel_cycles else 0):
        torch.cuda._sleep(args.kernel_cycles // args.kernels)
    optimizer.zero_grad()
    scaler.scale(model(batch.to(args.device, non_blocking=True)).square().mean()).backward()
    scaler.step(optimizer)
    scaler.update()
