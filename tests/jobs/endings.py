"""A job that ends or forks in every way there is. tests/exits runs it with and without an agent."""

import atexit
import ctypes
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections import Counter
from contextlib import suppress
from functools import partial
from operator import methodcaller

import kit
import torch

from profd import agent

LIFETIME_S = 100
LIBC, LIBC_WITH_GIL = ctypes.CDLL(None), ctypes.PyDLL(None)
DEVICE = os.environ.get("PROFD_TEST_DEVICE", "cpu")
NATIVE = os.environ["PROFD_TEST_LIBRARY"]
AGENT_FILES = os.path.dirname(agent.__file__)
FORKS = {"fork": os.fork, "c_fork": LIBC_WITH_GIL.fork, "c_fork_without_gil": LIBC.fork}


def raise_error():
    raise ValueError("the job's own error")


def send(number, handler=None):
    if handler is not None:
        LIBC.signal(number, handler)
    signal.pthread_kill(threading.get_ident(), number)


def leave_in_the_agent(_, frame):
    """A signal handler that raises only inside the agent, at a place that chance picks."""
    while frame is not None and not frame.f_code.co_filename.startswith(AGENT_FILES):
        frame = frame.f_back
    if frame is not None:
        raise SystemExit(3)


def tick(interval):
    """The signal is one that is ignored by default, as it is again once Python has shut down."""
    signal.signal(signal.SIGWINCH, leave_in_the_agent)
    ctypes.CDLL(NATIVE).send_every(signal.SIGWINCH, int(interval * 1e9))


def signal_in_the_agent():
    try:
        tick(random.uniform(1e-4, 1e-3))
        for _ in range(10):
            Trainer("cpu").step(backward=False)
    finally:
        signal.signal(signal.SIGWINCH, int.__eq__)
    sys.exit(3)


def signal_at_exit():
    """The signals come from just before the agent's exit handlers until Python has shut down."""
    atexit.register(tick, random.uniform(5e-5, 2e-3))


def py_exit():
    threading._shutdown = int  # on another thread, it would wait for the main one for ever
    ctypes.pythonapi.Py_Exit(4)


def natively(library, function):
    return lambda: (library(NATIVE).call_on_a_native_thread(function), time.sleep(LIFETIME_S))


WAYS = {
    "return": lambda: None,
    "sys.exit": lambda: sys.exit(7),
    "exception": raise_error,
    "ctrl-c": lambda: send(signal.SIGINT),
    "os._exit": lambda: os._exit(5),
    "exit": lambda: LIBC.exit(4),
    "exit with the GIL": lambda: LIBC_WITH_GIL.exit(4),
    "quick_exit": lambda: LIBC.quick_exit(4),
    "quick_exit with the GIL": lambda: LIBC_WITH_GIL.quick_exit(4),
    "Py_Exit": py_exit,
    "native exit": natively(ctypes.CDLL, LIBC.exit),
    "native exit while the GIL is held": natively(ctypes.PyDLL, LIBC.exit),
    "native quick_exit": natively(ctypes.CDLL, LIBC.quick_exit),
    "abort": os.abort,
    "SIGSEGV": lambda: send(signal.SIGSEGV),
    "SIGTERM": lambda: send(signal.SIGTERM),
    "SIGKILL": lambda: send(signal.SIGKILL),
    "handler in C": lambda: send(signal.SIGUSR1, LIBC.exit),
    "handler in Python": lambda: send(signal.SIGUSR2),
    "signal in the agent": signal_in_the_agent,
    "signal at exit": signal_at_exit,
    "exec": lambda: os.execv("/bin/sh", ["sh", "-c", "exit 6"]),
    "atexit os._exit": lambda: atexit.register(os._exit, 5),
    "atexit exit": lambda: atexit.register(LIBC.exit, 4),
    "atexit sys.exit": lambda: atexit.register(lambda: sys.exit(7)),
}


class Through(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, visit):
        context.visit = visit
        visit("operator")
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        context.visit("backward")
        return gradient, None


class Trainer:
    def __init__(self, device):
        self.weights = torch.ones(8, 8, device=device, requires_grad=True)
        self.optimizer = torch.optim.SGD([self.weights], 1e-6)

    def step(self, visit=lambda place: None, backward=True):
        hidden = self.weights
        for _ in range(20):
            hidden = torch.tanh(hidden @ self.weights)
        with torch.profiler.record_function("outer"), agent.scope("inner"):
            visit("scope")
            hidden = Through.apply(hidden, visit)
        if backward:
            hidden.sum().backward()
        self.optimizer.step()
        visit("loop")


def phase_now():
    running = getattr(sys.modules.get("profd.agent._runtime"), "agent", None)
    capture = running and running.captures.current
    if not capture or capture.done.is_set:
        return "none"
    return "finishing" if capture.left.is_set else capture.phase.name.lower()


def on_a_thread(function, **options):
    """It begins once this thread is asleep. A fork in C copies any wish for the GIL."""
    thread = threading.Thread(
        target=lambda: (time.sleep(0.02), function()), name="other", **options
    )
    thread.start()
    return thread


def wait_for_a_thread(function, **options):
    """Not with `join` alone: `Py_Exit` would wake this thread, and then end it at any point."""
    over = threading.Event()

    def run():
        try:
            function()
        finally:
            over.set()

    thread = on_a_thread(run, **options)
    over.wait()
    thread.join()


def in_child(maker, end):
    """Fork now. The child takes two steps and ends, and the parent tells its status."""

    def work():
        for _ in range(2):
            Trainer("cpu").step(backward=False)
        end()

    if maker == "multiprocessing":
        child = multiprocessing.get_context("fork").Process(target=work, name="child")
        child.start()
        child.join()
        status = child.exitcode
    elif maker == "subprocess":
        with suppress(subprocess.SubprocessError):
            status = None
            status = subprocess.call(["true"], preexec_fn=work)
    elif pid := FORKS[maker]():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    else:
        work()
        return
    kit.say("child", status)


def train(place, act):
    """Step until told the phase to wait for, and then `act` at this place of a step."""
    trainer, acted = Trainer(DEVICE), []
    trainer.step()
    kit.say("ready", os.getpid())
    while not (order := kit.command(0.002)):
        trainer.step()
    phase, delay = order.split()
    while phase_now() not in (phase, "none"):
        trainer.step()
    until = time.monotonic() + float(delay)

    def visit(here):
        if here == place and time.monotonic() >= until:
            acted.append(kit.say("phase", phase_now()))
            act()

    while not acted:
        trainer.step(visit)


def prepare(cpu_s=LIFETIME_S):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["TMPDIR"] = os.environ["PROFD_TEST_TMPDIR"]  # a killed job may leave a trace there
    warnings.filterwarnings("ignore", ".*multi-threaded")  # it has the pid
    signal.signal(signal.SIGUSR2, lambda *_: sys.exit(8))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    resource.setrlimit(resource.RLIMIT_CPU, (cpu_s, cpu_s))


def ends(way, place, trainer, actor, process):
    if process.startswith("captured "):
        in_captured_child(process.split()[1], (way, place, trainer, actor, "job"))
        return
    prepare()
    ctypes.CDLL(NATIVE).begin()
    atexit.register(print, "Python's exit handler")
    print("Python's buffered output")
    end = WAYS[way] if process == "job" else partial(in_child, process, WAYS[way])
    if actor == "other thread":
        end = partial(wait_for_a_thread, end)
    if trainer == "main":
        train(place, end)
    elif actor == "main":  # it ends the job under a training thread that stands still
        arrived, never = threading.Event(), threading.Event()
        on_a_thread(partial(train, place, lambda: (arrived.set(), never.wait())), daemon=True)
        arrived.wait()
        end()
    else:
        wait_for_a_thread(partial(train, place, end), daemon=trainer == "daemon")


def in_captured_child(maker, kind):
    if maker == "subprocess":
        kit.say("child", subprocess.call([sys.executable, __file__, "ends", *kind]))
    elif maker == "fork":
        fork_and_wait(kind)
    elif maker == "thread's_fork":
        on_a_thread(partial(fork_and_wait, kind)).join()
    else:
        context = multiprocessing.get_context(maker.removeprefix("multiprocessing_"))
        child = context.Process(target=ends, args=kind, name="child")
        child.start()
        child.join()
        kit.say("child", child.exitcode)


def fork_and_wait(kind):
    if pid := os.fork():
        kit.say("child", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    else:
        ends(*kind)


def forks(count, seed, patience_s):
    """Forks in C among steps that hold the GIL, and counts how the children end."""
    prepare(LIFETIME_S + int(count))
    rng, trainer, statuses = random.Random(seed), Trainer(DEVICE), Counter()
    for _ in range(20):
        trainer.step()
    kit.say("ready", os.getpid())
    kit.command(LIFETIME_S)
    for _ in range(int(count)):
        trainer.step()
        work = partial(sum, range(rng.randrange(2_000_000)))  # so the agent asks for the GIL
        fork = FORKS[rng.choice(["c_fork", "c_fork_without_gil"])]
        [end] = rng.choices([os._exit, LIBC.exit, sys.exit], [16, 3, 1])
        if not (pid := list(map(methodcaller("__call__"), (work, fork)))[1]):
            for _ in range(2):
                Trainer("cpu").step(backward=False)
            end(0)
        statuses[wait_or_kill(pid, float(patience_s))] += 1
    kit.say("children", statuses)


def small_stacks():
    least = 32768 if sys.version_info < (3, 15) else 53248
    threading.stack_size(least)
    trainer = Trainer("cpu")
    for _ in kit.loop(size_is_kept=lambda: threading.stack_size() == least):
        trainer.step()


def signal_in_fork_hook():
    """A handler raises inside the agent's hook in the child. Another hook in Python follows it."""
    prepare()
    os.register_at_fork(after_in_child=lambda: None)
    parent = os.getpid()

    def on_call(frame, event, _):
        if os.getpid() != parent and frame.f_code.co_name == "inherit":
            sys.setprofile(None)
            send(signal.SIGUSR2)

    sys.setprofile(on_call)
    if pid := os.fork():
        sys.setprofile(None)
        kit.say("child", wait_or_kill(pid, LIFETIME_S))


def hook_before_the_agents():
    """In the child, a finaliser calls the agent before the agent's hook has run."""

    class Steps:
        def __del__(self):
            agent.step()

    local, arrived = threading.local(), threading.Event()
    on_a_thread(lambda: (setattr(local, "it", Steps()), arrived.set(), time.sleep(9)), daemon=True)
    arrived.wait()
    prepare()
    if pid := os.fork():
        wait_or_kill(pid, LIFETIME_S)
    else:
        kit.say("failure", sys.modules["profd.agent._process.guard"].failure)
    os._exit(0)


def traced_at_exit():
    trainer = Trainer("cpu")
    atexit.register(lambda: kit.say("traced", sys.getprofile() is not None))
    for _ in kit.loop(is_traced=lambda: sys.getprofile() is not None):
        trainer.step()


def torchs_destructor(way):
    """Adds a static object to torch's library, whose destructor prints."""
    from profd.agent._process.pytorch import destructors, symbols

    inside = ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD)[symbols.LEAVE.names[0]]
    LIBC.strdup.restype = ctypes.c_void_p
    LIBC["__cxa_atexit"](LIBC.puts, ctypes.c_void_p(LIBC.strdup(b"destroyed")), inside)
    destructors.suspend()
    WAYS[way]()


def destructors_of_a_finish():
    """Tells how many exit handlers are added from the start of a finish to its end."""
    from profd.agent._process.pytorch import destructors
    from profd.agent._recorders.kineto.native import LIBRARY

    def count():
        return len(list(destructors._entries(destructors._list, last=0)))

    def counted(path, finish=LIBRARY.finish):
        before = count()
        finish(path)
        kit.say("added", count() - before)

    LIBRARY.finish, trainer = counted, Trainer("cpu")
    for _ in kit.loop():
        trainer.step()


def wait_or_kill(pid, seconds):
    deadline = time.monotonic() + seconds
    while not (found := os.waitpid(pid, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            return "hung"
        time.sleep(0.001)
    return os.waitstatus_to_exitcode(found[1])


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
