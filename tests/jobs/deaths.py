"""Trainers that end in a chosen way. One server forks them all, to import torch only once."""

import ctypes
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time

import kit
import torch


class Crashing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        time.sleep(0.5)  # long enough to be sampled
        ctypes.string_at(0)


def segfault():
    Crashing.apply(torch.ones(1, requires_grad=True)).sum().backward()


def exception():
    try:
        {}["label"]
    except KeyError as error:
        raise ValueError("the batch is corrupt") from error


def handled():
    try:
        exception()
    except ValueError:
        sys.exit(7)


def wait_in_scope():
    with torch.profiler.record_function("validation"):
        kit.say("waiting")
        time.sleep(60)


class Dying(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(0.01)
        return os.kill(os.getpid(), signal.SIGKILL) if index == 30 else index


def worker():
    for _ in torch.utils.data.DataLoader(Dying(), num_workers=1):
        pass


def unpack(index, fatal):
    if index == fatal:
        ctypes.string_at(0)  # the fatal line
    return index


class Corrupt(torch.utils.data.Dataset):
    def __init__(self, fatal):
        self.fatal = fatal

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        if self.fatal and not index:
            while not os.path.exists(f"seen-{os.getpid()}"):
                time.sleep(0.01)
        return unpack(index, self.fatal)


def _load(dataset, **options):
    """torch's error may come on any line of the trainer's, so it is left out of stderr.

    A batch is a list. A tensor is fetched from the worker, whose death would race with that.
    """
    try:
        list(torch.utils.data.DataLoader(dataset, num_workers=1, collate_fn=list, **options))
    except RuntimeError:
        sys.exit(1)


def worker_crash():
    _load(Corrupt(3))


def _never_connect():
    """As for a worker that crashes before its agent's thread has had a turn."""
    if "profd.agent" in sys.modules:
        sys.modules["profd.agent._link.link"].Link.start = lambda self: None


def early_worker_crash():
    _never_connect()
    _load(Corrupt(0))


def layered_worker_crash():
    """faulthandler saves the handler that it finds, and puts it back."""

    def toggle(_):
        kit.faulthandler.enable(open(os.devnull, "w"))  # noqa: SIM115
        kit.faulthandler.disable()
        kit.faulthandler.enable(open(os.devnull, "w"))  # noqa: SIM115

    _load(Corrupt(0), worker_init_fn=toggle)


def pool():
    """A pool ends its processes with SIGTERM, and a loader that is dropped ends its workers."""
    with multiprocessing.Pool(1) as processes:
        processes.apply(time.sleep, [0.3])
    next(iter(torch.utils.data.DataLoader(range(100), num_workers=1)))


def _train(ending):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.alarm(120)
    model, optimizer = kit.small()
    for _ in kit.loop(pause=0.01, ready_after=30):
        kit.train_step(model, optimizer)
        if os.path.exists(f"end-{os.getpid()}"):
            break
    {"os_exit": lambda: os._exit(3), "clean": int}.get(ending, globals().get(ending))()


def _run(ending):
    os.dup2(os.open(f"stderr-{os.getpid()}", os.O_WRONLY | os.O_CREAT), 2)
    os.dup2(os.pipe()[0], 0)  # the commands are the server's
    _train(ending)


def serve():
    """`fork ENDING` starts a trainer, which ends so once its file `end-PID` exists."""
    kit.faulthandler.disable()
    kit.load_optimizers()
    kit.say("ready")
    while (line := kit.command(60)) is not None:
        if line:
            child = multiprocessing.Process(target=_run, args=line.split()[1:], name="trainer")
            child.start()
            child.join()
            kit.say("ended", child.exitcode)


def waiting():
    """Rank 0 waits in a collective, with a full recorder, until rank 1's stdin ends."""
    kit.join_ranks()
    total = torch.ones(1)
    for _ in range(2100):
        torch.distributed.all_reduce(torch.ones(1))
    work = (
        None if torch.distributed.get_rank() else torch.distributed.all_reduce(total, async_op=True)
    )
    modules, longest, last = set(sys.modules), 0.0, time.monotonic()
    kit.say("ready")
    while (line := kit.command(0.001)) is not None:
        longest, last = max(longest, time.monotonic() - last), time.monotonic()
        if line:
            kit.say("report", {"imported": sorted(sys.modules.keys() - modules), "pause": longest})
            longest = 0.0
    work.wait() if work else torch.distributed.all_reduce(total)
    assert total.item() == 2
    torch.distributed.destroy_process_group()


class Lingering:
    def __del__(self, sleep=time.sleep):
        sleep(60)


def lingering(how):
    """Rank 1 ends its program while rank 0 waits for it, and then takes a minute to exit."""
    kit.join_ranks()
    kit.say("ready")
    if torch.distributed.get_rank() == 0:
        torch.distributed.barrier()
    elif how == "thread":
        threading.Thread(target=time.sleep, args=[60]).start()
    else:
        sys.lingering = Lingering()
        ctypes.pythonapi.Py_IncRef(
            ctypes.py_object(torch.distributed.group.WORLD)
        )  # stay connected
    if how != "clean":
        exception()


def _data_parallel():
    kit.faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    kit.join_ranks()
    model, optimizer = kit.small()
    model = torch.nn.parallel.DistributedDataParallel(model)
    kit.train_step(model, optimizer)
    kit.say("ready")
    kit.command(60)
    return model, optimizer


def short_shard():
    """Rank 1 has a batch fewer, and goes on to sum the epoch's loss."""
    model, optimizer = _data_parallel()
    for _ in range(4 if torch.distributed.get_rank() == 1 else 5):
        kit.train_step(model, optimizer)
    torch.distributed.all_reduce(torch.ones(1))  # the loss of the epoch


def meet():
    torch.distributed.barrier()


def checkpoint():
    if torch.distributed.get_rank() == 0:
        meet()  # only the writer comes here


def lone_barrier():
    """First rank 0 prepares the data while the others wait, which is sound."""
    _data_parallel()
    if torch.distributed.get_rank() != 0:
        meet()
    if torch.distributed.get_rank() == 0:
        meet()
    checkpoint()
    meet()
    kit.command(60)


def restarted():
    """Under torchrun: rank 1 raises in the first run, and rank 0 is killed in the second."""
    run, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
    os.environ["MEETING"] += str(run)
    kit.join_ranks()
    model, optimizer = kit.small()
    model = torch.nn.parallel.DistributedDataParallel(model)
    for step in range(10**4):
        kit.train_step(model, optimizer)
        time.sleep(0.01)
        if step == 20 and rank != run:
            os.kill(os.getpid(), signal.SIGKILL) if run else exception()


if __name__ == "__main__":
    kit.main(globals())
