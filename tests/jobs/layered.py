"""A model whose layers' times are known."""

import time

import kit
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Pause(torch.autograd.Function):
    @staticmethod
    def forward(context, x, forward_s, backward_s):
        context.seconds = backward_s
        context.save_for_backward(x)
        time.sleep(forward_s)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        assert context.saved_tensors
        time.sleep(context.seconds)
        return gradient, None, None


class Slow(nn.Module):
    def __init__(self, *seconds):
        super().__init__()
        self.seconds = seconds

    def forward(self, x):
        return Pause.apply(x, *self.seconds)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attn, self.mlp, self.proj = Slow(0.002, 0), Slow(0, 0.01), nn.Linear(width, width)

    def forward(self, x):
        return x + self.proj(self.mlp(self.attn(x)))


class Net(nn.Module):
    def __init__(self, width, call):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.h = nn.ModuleList(Block(width) for _ in range(3))
        self.call = call

    def forward(self, x):
        x = self.embed(x)
        for block in self.h:
            x = self.call(block, x)
        return x


def train(how="plain", device="cpu"):
    def call(block, x):
        return (
            block(x) if how == "plain" else checkpoint(block, x, use_reentrant=how == "reentrant")
        )

    kit.load_optimizers()
    width = 8 if device == "cpu" else 1024
    model = Net(width, call).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    for _ in kit.loop():
        optimizer.zero_grad()
        model(torch.ones(width, width, device=device)).mean().backward()
        optimizer.step()


def unlike():
    """One block is slow, and two other models share a class."""
    kit.load_optimizers()
    model = Net(8, lambda block, x: block(x))
    model.h.extend(Block(8) for _ in range(2))
    model.h[2].attn.seconds = 0.2, 0
    actor, critic = nn.Sequential(nn.ReLU(), nn.Linear(8, 8)), nn.Sequential(nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    for _ in kit.loop():
        critic(actor(model(torch.ones(8, 8)))).mean().backward()
        optimizer.step()


kit.main(globals())
