"""An exam job as a peer's manual asks for it: `peer_job.py TOOL MODULE NAME`.

It runs until it has enough steps for the peers, and writes its mean step to the file `step_ms`.
"""

import os
import signal
import sys
import threading
import time
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

LIFE_S = 120
WARM_UP_STEPS, STEPS, SECONDS = 5, 50, 3.0


def largest_model(step):
    """Of the modules that a step calls."""
    called = [nn.Identity()]
    with register_module_forward_pre_hook(lambda module, _: called.append(module)):
        step()
    return max(called, key=lambda module: sum(each.numel() for each in module.parameters()))


def under_traceml(build):
    """Its step must begin after the loader has given the batch, which an exam's step fetches.

    It says nothing without a wait for input, so a job that has no loader gets an empty one.
    """
    import traceml_ai as traceml

    traceml.init(mode="auto")
    timed_iter, scope = DataLoader.__iter__, ExitStack()
    no_wait = timed_iter(DataLoader(range(10**9), batch_size=None))
    has_loader = is_due = False

    def begin():
        nonlocal is_due
        if is_due:
            scope.enter_context(traceml.trace_step(model))
        is_due = False

    def batches(loader):
        nonlocal has_loader
        for batch in timed_iter(loader):
            if threading.current_thread() is threading.main_thread():
                has_loader = True
                begin()
            yield batch

    def traced():
        nonlocal is_due
        with scope:
            is_due = True
            if not has_loader:
                next(no_wait)
                begin()
            step()

    DataLoader.__iter__ = batches
    step, has_loader = build(), False
    model = largest_model(step)
    return traced


def under_train_doctor(build):
    """It counts an optimizer's steps by itself, and a job that has none must mark them."""
    import train_doctor

    step, updates = build(), []
    hook = register_optimizer_step_post_hook(lambda *_: updates.append(1))
    for _ in range(WARM_UP_STEPS):
        step()
    hook.remove()
    return step if updates else lambda: (step(), train_doctor.step())


def is_over(steps, seconds):
    over = torch.tensor(steps >= STEPS and seconds >= SECONDS)
    if torch.distributed.is_initialized():
        torch.distributed.broadcast(over, 0)
    return bool(over)


def main(tool, module, name):
    signal.alarm(LIFE_S)
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.exam.case import CASES

    torch.set_num_threads(1)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        torch.distributed.init_process_group("gloo")
    function = getattr(import_module(module), name)
    build = (lambda: function(False)) if name in CASES and not CASES[name].healthy else function
    wrap = {"traceml": under_traceml, "train-doctor": under_train_doctor}.get(tool)
    step = wrap(build) if wrap else build()
    for _ in range(WARM_UP_STEPS):
        step()
    began, steps = time.perf_counter(), 0
    while steps % 10 or not is_over(steps, time.perf_counter() - began):
        step()
        steps += 1
    Path("step_ms").write_text(str((time.perf_counter() - began) / steps * 1e3))
    if tool != "traceml":  # which reports at the exit
        os._exit(0)  # a job's helper threads need not end


if __name__ == "__main__":
    main(*sys.argv[1:])
