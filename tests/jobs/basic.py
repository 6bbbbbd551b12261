"""Ordinary training."""

import sys

import kit
import torch


def train():
    model, optimizer = kit.small()
    steps = 0
    for step in kit.loop(exit=lambda status: sys.exit(int(status)), stall=kit.stall):
        torch.full((step % 1000 + 1,), 0.0)  # with shapes, this tells which step a trace holds
        kit.train_step(model, optimizer)
        steps += 1
    kit.say("done", [steps, kit.fingerprint(model)])


def replay(steps):
    model, optimizer = kit.small()
    for _ in range(int(steps)):
        kit.train_step(model, optimizer)
    kit.say("done", [int(steps), kit.fingerprint(model)])


def dense():
    model, optimizer = kit.dense()
    for _ in kit.loop(pause=0, exit=lambda status: sys.exit(int(status))):
        kit.train_step(model, optimizer, 64)


def imports_the_agent():
    import profd.agent.auto  # noqa: F401

    train()


def starts_the_agent(directory):
    from profd import agent

    agent.start(directory=directory, job="my job", rank=3)
    train()


if __name__ == "__main__":
    kit.main(globals())
