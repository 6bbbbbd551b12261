"""Jobs that do, on command, the things that crash other profilers."""

import ctypes
import gc
import os
import signal
import sys
import tempfile
import threading
import time

import kit
import psutil
import torch
from torch import nn
from torch.profiler import profile, record_function, schedule


def addmm_calls(profiler):
    return sum(event.count for event in profiler.key_averages() if event.key == "aten::addmm")


def own_profiler(late_agent=""):
    """Each profile covers three steps of the small model, which make six aten::addmm."""
    model, optimizer = kit.small()
    other, held = kit.small()[0], {}

    def steps():
        for _ in range(3):
            kit.train_step(model, optimizer)

    def whole(work=steps):
        with profile(acc_events=True) as profiler:
            work()
        return addmm_calls(profiler)

    def on_a_thread():
        held["result"] = whole(lambda: [kit.loss_of(other) for _ in range(3)])

    def beside():
        held.pop("result", None)
        threading.Thread(target=on_a_thread).start()

    def joined():
        def once_it_waits():
            main = psutil.Process()  # its status is its main thread's
            while (
                sys._current_frames()[threading.main_thread().ident].f_code is not joined.__code__
            ):
                time.sleep(0.001)
            while main.status() != psutil.STATUS_SLEEPING:
                time.sleep(0.001)
            on_a_thread()
            over.release()

        (over := threading.Lock()).acquire()
        threading.Thread(target=once_it_waits).start()
        over.acquire()
        return held["result"]

    def begin(warmup):
        plan = schedule(wait=0, warmup=1, active=1, repeat=1) if int(warmup) else None
        held["profiler"] = profile(schedule=plan, acc_events=True)
        held["profiler"].start()

    def end():
        profiler = held.pop("profiler")
        profiler.step()
        steps()
        profiler.stop()
        return addmm_calls(profiler)

    if late_agent:
        begin(1)
        import profd.agent.auto  # noqa: F401
    commands = {"whole": whole, "beside": beside, "joined": joined, "begin": begin, "end": end}
    for _ in kit.loop(result=lambda: held.get("result"), **commands):
        kit.train_step(model, optimizer)


def stack_profiles():
    """One with_stack profile after another, so that any other thread's wait spans two."""
    from torch.profiler import profile

    model, optimizer = kit.small()
    for _ in kit.loop(pause=0):
        with profile(with_stack=True):
            kit.train_step(model, optimizer)


def anything(size="small"):
    model, optimizer = kit.small() if size == "small" else kit.dense()

    def fail():
        raise ValueError("the job's own error")

    def block(seconds):
        kit.say("blocked")
        ctypes.CDLL(None).sleep(int(seconds))

    def hold_gil(seconds):
        kit.say("blocked")
        ctypes.PyDLL(None).sleep(int(seconds))

    def spin():
        """Tiny operators without end, and no step."""
        kit.say("spinning")
        x = torch.ones(1)
        while kit.command() == "":
            for _ in range(100):
                x.add_(1)

    def break_agent(where):
        module, _, name = where.rpartition(":")
        owner, _, method = name.partition(".")
        setattr(getattr(sys.modules[module], owner), method, lambda *args, **keywords: 1 / 0)

    def close_files():
        """As a daemonising library would; then open files that take the freed numbers."""
        os.closerange(3, 1024)
        own.extend(tempfile.TemporaryFile() for _ in range(8))  # noqa: SIM115

    own = []
    commands = {
        "exit": lambda status: sys.exit(int(status)),
        "fail": fail,
        "stall": kit.stall,
        "block": block,
        "hold_gil": hold_gil,
        "spin": spin,
        "resources": kit.resources,
        "profiling": torch.autograd._profiler_enabled,
        "shorten": kit.shorten,
        "break_agent": break_agent,
        "close_files": close_files,
        "own_files": lambda: [os.fstat(file.fileno()).st_size for file in own],
    }
    for _ in kit.loop(pause=0.002 if size == "small" else 0, **commands):
        kit.train_step(model, optimizer, 8 if size == "small" else 64)


def pretends(what):
    """Another torch than the one installed, as far as the agent asks."""
    if what == "no_kineto":
        torch.autograd.kineto_available = lambda: False
    else:
        torch.__version__, sys.frozen = "3.7.0", True  # a frozen program can start no check
    import profd.agent.auto  # noqa: F401

    anything()


def short_lived_threads():
    """Each thread takes steps until told to end, and then the next one begins."""
    model, optimizer = kit.small()
    ending = threading.Event()

    def train():
        while not ending.wait(0.002):
            kit.train_step(model, optimizer)

    def replace():
        ending.set()
        threads[-1].join()
        ending.clear()
        threads.append(threading.Thread(target=train, daemon=True))
        threads[-1].start()

    threads = [threading.Thread(target=train, daemon=True)]
    threads[0].start()
    for _ in kit.loop(replace=replace):
        pass
    ending.set()
    threads[-1].join()


def signals():
    """Raises from a signal handler at random moments, and counts what it fails to catch."""
    model, optimizer = kit.small()
    counts = {"raised": 0, "caught": 0}

    def alarm(*_):
        counts["raised"] += 1
        raise TimeoutError

    from profd import agent

    signal.signal(signal.SIGALRM, alarm)
    for step in kit.loop(pause=0, counts=lambda: counts):
        kit.train_step(model, optimizer)
        agent.step()
        try:
            signal.setitimer(signal.ITIMER_REAL, 1e-6 * (5 + step * 7 % 300))
            for _ in range(20):
                with agent.scope("interrupted"):
                    agent.step()
            for _ in range(1000):  # in short naps: a signal just before one does not end it
                time.sleep(0.001)
        except TimeoutError:
            counts["caught"] += 1


def finalisers():
    """Lists the Python functions that freeing a scope, or collecting garbage, runs here."""
    model, optimizer = kit.small()
    gc.disable()
    called = set()

    def note(frame, event, _):
        if event == "call":
            called.add(frame.f_code.co_name)

    def free():
        with torch.profiler.record_function("brief") as scope:
            pass
        sys.setprofile(note)
        del scope
        gc.collect()
        sys.setprofile(None)
        return sorted(called)

    for _ in kit.loop(free=free, forget=lambda: (free(), called.clear())):
        kit.train_step(model, optimizer)


def full_collection_is_due():
    """Its steps leave no object behind, so nothing starts that collection."""
    model, optimizer = kit.small()
    for _ in range(2100):  # the agent's history is full
        optimizer.step()
    survivors = []

    def collections():
        return gc.get_stats()[2]["collections"]

    def make_due():
        gc.collect()
        gc.disable()
        survivors.extend([] for _ in range(len(gc.get_objects()) // 3 + 1000))
        while gc.get_count()[2] <= gc.get_threshold()[2]:
            gc.collect(1)
        gc.enable()
        for _ in range(25):
            kit.train_step(model, optimizer)
        return collections()

    def allocate():
        survivors.extend([] for _ in range(3000))
        return collections()

    for _ in kit.loop(make_due=make_due, collections=collections, allocate=allocate):
        kit.train_step(model, optimizer)


def ddp(timeout_s="60"):
    kit.join_ranks(int(timeout_s))
    model, optimizer = kit.small()
    model = nn.parallel.DistributedDataParallel(model)
    for _ in kit.together(kit.loop()):
        kit.train_step(model, optimizer)


def late_collective():
    """A collective that one rank starts on command stays in flight until the other does."""
    kit.join_ranks()
    model, optimizer = kit.small()
    pending = []

    def start():
        pending.append(torch.distributed.all_reduce(torch.ones(1), async_op=True))

    commands = {"start": start, "wait": lambda: pending.pop().wait(), "shorten": kit.shorten}
    for _ in kit.loop(**commands):
        kit.train_step(model, optimizer)


def unpatched_names():
    """Names that reach Kineto by a way that the agent does not see, and spoil its JSON."""
    model, optimizer = kit.small()
    for _ in kit.loop():
        with torch._C._profiler._RecordFunctionFast('a "quoted" name'), record_function("plain"):
            kit.loss_of(model)
        optimizer.step()


if __name__ == "__main__":
    kit.main(globals())
