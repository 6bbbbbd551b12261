"""Trainers that come to wait for ever. One server forks them all, to import torch only once."""

import concurrent.futures
import ctypes
import fcntl
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
import time

import kit
import torch
from torch.utils.data import DataLoader


class Rows:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return self.read(index)


def load(read, **options):
    for _ in DataLoader(Rows(read), num_workers=2, **options):
        pass


def retry(index):
    while index == 5:
        time.sleep(0.05)
    return index


def retrying_worker():
    load(retry)


def lock_at_fork():
    index_lock, taken = threading.Lock(), threading.Event()

    def rebuild():
        with index_lock:
            taken.set()
            time.sleep(240)

    def look_up(index):
        with index_lock:
            return index

    threading.Thread(target=rebuild, name="indexer", daemon=True).start()
    taken.wait()
    load(look_up)


def relock(index):
    """A worker takes a mutex twice, with the GIL held."""
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2 if index == 3 else 0):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)
    return index


def silent_worker():
    load(relock)


def unpicklable_batch():
    load(int, collate_fn=lambda rows: threading.Lock())


class Prefetcher:
    def __init__(self):
        self.batches = queue.Queue(2)

    def produce(self):
        self.batches.put({}["label"])


def dead_producer():
    source = Prefetcher()
    threading.Thread(target=source.produce, name="prefetch").start()
    source.batches.get()


def polled_producer():
    source = Prefetcher()
    threading.Thread(target=source.produce, name="prefetch").start()
    while source.batches.empty():
        time.sleep(0.5)


class Downloader:
    def __init__(self):
        self.files = queue.Queue()

    def work(self):
        self.deliver(os.read(os.pipe()[0], 1))

    def deliver(self, data):
        self.files.put(data)


def stuck_producer():
    """An unrelated thread has died, and another sleeps."""
    threading.Thread(target=Prefetcher().produce).start()
    threading.Thread(target=retry, args=[5], daemon=True).start()
    source = Downloader()
    threading.Thread(target=source.work, name="download", daemon=True).start()
    source.files.get()


def released_lock():
    """A thread that once had the lock is not its holder."""
    cache, done = threading.Lock(), threading.Event()

    def warm_up():
        with cache:
            done.set()
        time.sleep(240)

    threading.Thread(target=warm_up, daemon=True).start()
    done.wait()
    with cache:
        evict(cache)


def evict(cache):
    with cache:
        pass


def failed_task():
    source, pool = Prefetcher(), concurrent.futures.ThreadPoolExecutor(1)
    pool.submit(source.produce)
    source.batches.get()


def upload(todo):
    todo.get()


def thread_at_exit():
    threading.Thread(target=time.sleep, args=[240], name="harmless", daemon=True).start()
    threading.Thread(target=upload, args=[queue.Queue()], name="uploader").start()


def crossed_locks():
    weights, stats, both = threading.Lock(), threading.Lock(), threading.Barrier(2)

    def average():
        with stats:
            both.wait()
            with weights:
                pass

    threading.Thread(target=average, name="averager", daemon=True).start()
    with weights:
        both.wait()
        with stats:
            pass


def report(results):
    results.put(bytes(1 << 20))


def join_before_get():
    child = multiprocessing.Process(target=report, args=[results := multiprocessing.Queue()])
    child.start()
    child.join()
    results.get()


def unread_pipe():
    subprocess.Popen(["head", "-c", "1000000", "/dev/zero"], stdout=subprocess.PIPE).wait()


def score(shard):
    return os.kill(os.getpid(), signal.SIGSEGV) if shard == 1 else shard


def killed_in_pool():
    with multiprocessing.Pool(2) as pool:
        pool.map(time.sleep, [0.3, 0.3])  # each has met the daemon by then
        pool.map(score, range(3))


def failed_child():
    results = multiprocessing.Queue()
    multiprocessing.Process(target=os._exit, args=[3]).start()
    results.get()


def builtin_task():
    concurrent.futures.ProcessPoolExecutor(2).submit(time.sleep, 240).result()


def evaluate():
    torch.ones(1 << 20).add_(1)


def openmp_after_fork():
    torch.set_num_threads(2)
    evaluate()
    child = multiprocessing.Process(target=evaluate)
    child.start()
    child.join()


def nested_future():
    pool = concurrent.futures.ThreadPoolExecutor(1, "io")

    def save():
        pool.submit(int).result()

    pool.submit(save).result()


def child_without_agent():
    code = "import time\ndef poll_server():\n    time.sleep(240)\npoll_server()"
    subprocess.run([sys.executable, "-I", "-c", code], check=True)


def locked_file():
    with (
        open(f"lock-{os.getpid()}", "w") as file,
        subprocess.Popen(["flock", file.name, "-c", "echo; exec sleep 240"], stdout=-1) as holder,
    ):
        holder.stdout.readline()
        fcntl.flock(file, fcntl.LOCK_EX)


def loading_rank():
    """A worker of rank 2 gets stuck. `pause` gives the longest 1 ms sleep since the last one."""

    def time_sleeps():
        longest, last = 0.0, time.monotonic()
        while (line := kit.command(0.001)) is not None:
            longest, last = max(longest, time.monotonic() - last), time.monotonic()
            if line:
                kit.say("pause", longest)
                longest = 0.0

    os.register_at_fork(after_in_child=lambda: signal.alarm(240))
    signal.alarm(240)
    kit.join_ranks()
    model, optimizer = kit.small()
    is_odd = torch.distributed.get_rank() == 2
    rows = Rows(lambda index: retry(index - 55 if is_odd else 0))
    for step, _ in enumerate(DataLoader(rows, num_workers=8)):
        kit.train_step(model, optimizer)
        if step == 59:
            threading.Thread(target=time_sleeps, daemon=True).start()
            kit.say("ready")
        torch.distributed.all_reduce(torch.ones(1))


def _train(fault):
    os.setpgid(0, 0)
    signal.alarm(240)
    os.register_at_fork(after_in_child=lambda: signal.alarm(240))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    model, optimizer = kit.small()
    for _ in range(10):
        kit.train_step(model, optimizer)
        time.sleep(0.01)
    kit.say("stuck", [fault, os.getpid()])
    globals()[fault]()


def serve():
    kit.faulthandler.disable()
    kit.load_optimizers()
    torch.set_num_threads(1)
    kit.say("ready")
    while (line := kit.command(60)) is not None:
        for fault in line.split():
            multiprocessing.Process(target=_train, args=[fault]).start()
    for child in multiprocessing.active_children():
        os.killpg(child.pid, signal.SIGKILL)


if __name__ == "__main__":
    kit.main(globals())
