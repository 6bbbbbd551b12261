"""Jobs that use up descriptors, threads, children, shared memory or mappings, and steady ones.

Each stops gaining at a cap. After a SIGUSR1, those that can then run into a limit of their own.
"""

import ctypes
import itertools
import mmap
import multiprocessing
import os
import resource
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import kit
import torch
from torch.utils.data import DataLoader, Dataset

KB = 1024
CAP = 3000
"""In steps."""
SHM_BYTES = 256 * KB * KB
_CLONE_NEWNS, _PRIVATE_TREE = 0x20000, 1 << 18 | 1 << 14


def train(each_step=lambda step, batch: None, batches=None):
    """It also keeps its losses, which gain an item in each step and hold nothing."""
    (model, optimizer), losses = kit.small(), []
    batches = itertools.repeat(None) if batches is None else batches
    for step, batch in zip(kit.loop(pause=0.025), batches, strict=False):
        optimizer.zero_grad()
        optimizer.step()
        losses.append(model[0].bias[0].item())
        if step < CAP:
            each_step(step, batch)


def limit_files(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, count))


def limit_files_when_told(spare=20):
    signal.signal(signal.SIGUSR1, lambda *_: limit_files(len(os.listdir("/proc/self/fd")) + spare))


def own_shm():
    libc = ctypes.CDLL(None)
    assert not libc.unshare(_CLONE_NEWNS) and not libc.mount(None, b"/", None, _PRIVATE_TREE, None)
    assert not libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", 0, f"size={SHM_BYTES}".encode())


class Rows(Dataset):
    def __init__(self, read=lambda: torch.ones(8), length=10**6):
        self.read, self.length = read, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read()


def batches():
    """Each tensor from a worker keeps a descriptor."""
    limit_files(4000)
    seen = []

    def keep(step, batch):
        seen.append(batch)  # batches

    loader = iter(DataLoader(Rows(), num_workers=1))
    limit_files_when_told(spare=60)
    train(keep, loader)


class Shards(Rows):
    def __getitem__(self, index):
        return os.open(__file__, os.O_RDONLY)  # in_worker


def in_worker():
    def start(_):
        limit_files(4000)
        limit_files_when_told(spare=60)

    train(batches=DataLoader(Shards(), num_workers=1, worker_init_fn=start, collate_fn=list))


def sockets():
    clients = {}

    def connect(step, batch):
        clients[step] = {"connection": socket.socket(socket.AF_UNIX)}  # sockets

    train(connect)


def upload():
    threading.Event().wait()


def threads():
    def start(step, batch):
        if step % 8 == 0:
            threading.Thread(target=upload, daemon=True).start()  # threads

    def leave_room_for_some(*_):
        with open("/proc/self/statm") as file:
            most = int(file.read().split()[0]) * mmap.PAGESIZE + 80 * KB * KB
        resource.setrlimit(resource.RLIMIT_AS, (most, most))

    signal.signal(signal.SIGUSR1, leave_room_for_some)
    train(start)


def zombies():
    def notify(step, batch):
        if step % 10 == 0:
            os.posix_spawn("/bin/true", ["true"], {})  # zombies

    train(notify)


def as_a_user():
    """`ulimit -u` does not bind root. Only root can reach the daemon, so that comes first."""
    signal.signal(signal.SIGUSR1, lambda *_: os.setuid(61_000 + os.getpid() % 1000))
    resource.setrlimit(resource.RLIMIT_NPROC, (60, 60))
    zombies()


def commands():
    monitors = []

    def start(step, batch):
        if step % 15 == 0:
            monitors.append(subprocess.Popen(["sleep", "100"]))  # commands

    train(start)


def pools():
    kept = []

    def evaluate(step, batch):
        if step % 30 == 0 and step < 1200:
            kept.append(multiprocessing.get_context("fork").Pool(1))  # pools

    train(evaluate)


def mappings():
    pages = []

    def map_more(step, batch):
        pages.append([mmap.mmap(-1, mmap.PAGESIZE) for _ in range(4)])  # mappings

    train(map_more)


def shared():
    """With files by name, a tensor keeps no descriptor."""
    own_shm()
    torch.multiprocessing.set_sharing_strategy("file_system")
    signal.signal(signal.SIGUSR1, lambda *_: fill_shm(leaving=6 * KB * KB))
    outputs = []

    def keep(step, batch):
        outputs.append(batch)  # shared

    train(keep, DataLoader(Rows(lambda: torch.ones(16 * KB)), num_workers=1))


def fill_shm(leaving):
    sizes = os.statvfs("/dev/shm")
    with open("/dev/shm/ballast", "wb") as file:
        os.posix_fallocate(file.fileno(), 0, sizes.f_bavail * sizes.f_frsize - leaving)


# Steady jobs.


def epochs():
    loader = DataLoader(Rows(length=40), num_workers=2)
    train(batches=itertools.chain.from_iterable(itertools.repeat(loader)))


def tidy():
    """It takes all of them, and gives them back."""
    files = []

    def work(step, batch):
        files.append(open(__file__))  # noqa: SIM115
        if step % 60 == 0:
            while files:
                files.pop().close()
            subprocess.run(["true"], check=True)
            with ThreadPoolExecutor(12) as pool:
                list(pool.map(time.sleep, [0.01] * 12))

    train(work)


def several(*names):
    kit.fork_each(globals(), names)


if __name__ == "__main__":
    kit.main(globals())
