"""A job on the simulator that reports each call to CUDA, and each start and stop of Kineto.

It trains on the CPU, so that the calls are the agent's. All it asks of CUDA itself is one launch a
step on GPU 3, which it uses without `set_device`.
"""

import ctypes
import signal
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType

import kit
import torch

from profd.agent._device.follower import DeviceFollower
from profd.agent._recorders.kineto import profiler
from tests.simulator import device

GPU = 3
MONITORS = ("_cupti_monitor", "_cupti.monitor", "_cuspy.core")
state = {"busy": False, "slow": False}
getenv = ctypes.CDLL(None).getenv
getenv.restype = ctypes.c_char_p


def variables():
    return [name for name in ("TEARDOWN_CUPTI", "KINETO_LOG_LEVEL") if getenv(name.encode())]


def note_kineto():
    prepare, finish = profiler._prepare, profiler.LIBRARY.finish

    def noted_prepare(config, activities):
        device.note(" ".join(["prepare", *sorted(each.name for each in activities), *variables()]))
        prepare(config, activities)

    def noted_finish(path):
        device.note(" ".join(["finish", *variables()]))
        state["slow"] = state.pop("slow_afterwards", False)
        finish(path)

    profiler._prepare, profiler.LIBRARY.finish = noted_prepare, noted_finish


def take_calls():
    """Each one's name and device, whether this thread made it, and if in a graph capture."""
    here = threading.get_native_id()
    return [[c.name, c.device, c.thread == here, c.capturing] for c in device.take_calls()]


def train(build):
    DeviceFollower.tick = lambda *_: None  # so that the calls are a capture's alone
    total, graph_capture = torch.zeros(1, device=f"cuda:{GPU}"), ExitStack()

    def capture_graph(on):
        """It stays open over many steps. Closing it raises if a call has spoiled it."""
        if on == "on":
            graph_capture.enter_context(torch.cuda.device(GPU))
            graph_capture.enter_context(torch.cuda.graph(torch.cuda.CUDAGraph()))
            total.add_(1)
        else:
            graph_capture.close()

    def hold(on):
        state["busy"] = on == "on"
        device.hold(state["busy"])
        signal.alarm(180 if state["busy"] else 0)  # a wait for a held device spins for ever

    def replay():
        """Like a loop of `graph.replay()`, it calls no module and no optimizer."""
        kit.say("replaying")
        while kit.command(0.002) == "":
            total.add_(1)

    capture_graph("on")
    capture_graph("off")
    if build == "rocm":
        torch.version.cuda, torch.version.hip = None, "6.4"
    elif build == "monitored":  # the real module needs cupti-python, and a real CUPTI
        home = Path(torch.profiler.__file__).parent
        [module] = [each for each in MONITORS if (home / f"{each.replace('.', '/')}.py").exists()]
        sys.modules[f"torch.profiler.{module}"] = ModuleType(module)
    elif build != "as installed":
        torch.version.cuda = build
    model = kit.small()[0]
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)  # Adam's step asks about graphs
    commands = {
        "calls": take_calls,
        "contexts": device.contexts,
        "graph": capture_graph,
        "hold": hold,
        "set": lambda name, on: state.update({name: on == "on"}),
        "variables": variables,
        "profiling": torch.autograd._profiler_enabled,
        "replay": replay,
    }
    note_kineto()
    device.log_calls()
    for _ in kit.loop(**commands):
        if not state["busy"]:  # a full queue would keep the job from its next command
            total.add_(1)
        kit.train_step(model, optimizer)
        time.sleep(0.1 * state["slow"])


if __name__ == "__main__":
    kit.main(globals())
