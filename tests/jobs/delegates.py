"""Jobs that hand work to an accelerator."""

import hashlib
import time

import kit
import torch
from torch import nn

from profd import agent


def npu():
    """An imagined device at 500 MHz, whose counter has nothing to do with the host's clock."""
    model, optimizer = kit.small()
    for step in kit.loop():
        with agent.scope("offload"):
            time.sleep(0.004)
            base = 7_000_000_000 + step * 10_000_000
            agent.delegate_event("conv", base, base + 500_000, backend="npu")
            agent.delegate_event("gemm", base + 600_000, base + 1_600_000, backend="npu")
        kit.train_step(model, optimizer)


class Counting(nn.Module):
    """Its output depends on every earlier run, so a run on a copy of it would show."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
        self.register_buffer("runs", torch.zeros(1))

    def forward(self, x):
        self.runs.add_(1)
        return self.layers(x) + self.runs


def export(path):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    exported = torch.export.export(Counting().eval(), (torch.ones(64, 256),))
    lowered = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["runs"])])
    with open(path, "wb") as file:
        file.write(lowered.to_executorch(config).buffer)


def executorch(path, runs=""):
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(path)
    method, digest, done = program.load_method("forward"), hashlib.sha256(), 0
    for _ in range(int(runs)) if runs else kit.loop(pause=0):
        [output] = method.execute([torch.ones(64, 256)])
        digest.update(output.numpy().tobytes())
        done += 1
    kit.say("done", [done, digest.hexdigest()])


if __name__ == "__main__":
    kit.main(globals())
