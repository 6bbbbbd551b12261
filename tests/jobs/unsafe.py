"""Jobs that a careless profiler would crash or fill with memory. Each caps its own growth."""

import os
import resource
import sys
import threading
import time
import warnings

import kit
import torch

CAP_BYTES = 1500 << 20
CAP_S = 600

warnings.filterwarnings("ignore", "`torch.jit.script` is (deprecated|not supported)")


def resident():
    """Without the ring, whose fixed size the agent takes at some time after the first step."""
    with open("/proc/self/statm") as file:
        pages, shared = map(int, file.read().split()[1:3])
    return (pages - shared) * resource.getpagesize()


def capped():
    """Returns a function that gives the peak growth since its last call."""
    sizes = {"base": resident(), "peak": 0}

    def watch():
        ceiling, deadline = resident() + CAP_BYTES, time.monotonic() + CAP_S
        while (size := resident()) < ceiling and time.monotonic() < deadline:
            sizes["peak"] = max(sizes["peak"], size)
            time.sleep(0.01)
        os._exit(99)

    def growth():
        grown = sizes["peak"] - sizes["base"]
        sizes.update(base=sizes["peak"], peak=0)
        return grown

    threading.Thread(target=watch, daemon=True).start()
    return growth


def large_tensors(how="plain"):
    """Tensors of 8 MB, all dead by the next step."""
    model, optimizer = kit.small()
    x = torch.ones(2048, 1024)
    work = {
        "plain": lambda: (torch.ones(2048, 1024) * 2).sin(),
        "jvp": lambda: torch.func.jvp(lambda y: (y * 2).sin(), (x,), (x,)),
        "vmap": lambda: torch.vmap(lambda y: (y * 2).sin())(x),
    }
    for _ in kit.loop(pause=0, ready_after=10, growth=capped()):
        work[how]()
        kit.train_step(model, optimizer)


def limited():
    """`limit KIND MB` leaves that much of a resource limit to spare."""
    model, optimizer = kit.dense()

    def limit(kind, spare_mb):
        with open("/proc/self/statm") as file:
            used = int(file.read().split()[{"AS": 0, "DATA": 5}[kind]]) * resource.getpagesize()
        soft = resource.RLIM_INFINITY if spare_mb == "none" else used + (int(spare_mb) << 20)
        resource.setrlimit(getattr(resource, f"RLIMIT_{kind}"), (soft, resource.RLIM_INFINITY))

    capped()
    for _ in kit.loop(pause=0, limit=limit):
        kit.train_step(model, optimizer, 64)


def inner_steps():
    """`enter KIND` takes steps inside a scope of torch's C++, until the next command."""
    import greenlet

    model, optimizer = kit.small()

    def step():
        with torch.enable_grad():
            kit.train_step(model, optimizer)
        return kit.command(0.002) == ""

    def solve():
        while step():
            pass

    class Solver(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            solve()
            return x.clone()

    reused = torch._C._profiler._RecordFunctionFast("reused")

    def in_a_fast_scope(_):
        with reused:
            solve()

    def beside_a_greenlet(_):
        """The scope is on a stack that is switched out."""
        home = greenlet.getcurrent()

        class Suspended(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                home.switch()
                return x.clone()

        other = greenlet.greenlet(Suspended.apply)
        other.switch(torch.ones(1))
        solve()
        other.switch()

    library = torch.library.Library("jobs", "DEF")
    library.define("solve(Tensor x) -> ()")
    library.impl("solve", lambda x: solve(), "CompositeImplicitAutograd")
    STEPS.append(step)
    kinds = {
        "function": lambda x: Solver.apply(x),
        "operator": torch.ops.jobs.solve,
        "script": kit.script(scripted_solver),
        "python": lambda x: solve(),
        "fast": in_a_fast_scope,
        "greenlet": beside_a_greenlet,
    }

    entering = []
    for _ in kit.loop(enter=entering.append, shorten=kit.shorten):
        if entering:
            kinds[entering.pop()](torch.ones(1))
            kit.say("returned")
        kit.train_step(model, optimizer)


STEPS = []


@torch.jit.ignore
def python_step() -> bool:
    return STEPS[0]()


def scripted_solver(x: torch.Tensor):
    while python_step():
        pass
    return x


def spin(stop: torch.Tensor, x: torch.Tensor):
    while not bool(stop):
        x.tanh_()  # in place, or the compiler would read `stop` only once
    return x


def fork_spin(stop: torch.Tensor, x: torch.Tensor):
    return torch.jit._fork(spin, stop, x)  # from plain Python, the task would run inline


def scripts():
    """Runs tiny operators in C++: on this thread for `call`, or on another for `fork`."""
    model, optimizer = kit.small()
    stop, futures, growth = torch.zeros(1), [], capped()
    called, forked = kit.script(spin), kit.script(fork_spin)

    def call():
        def answer():
            kit.say("calling")
            while kit.command(0.1) == "":
                pass
            stop.fill_(1)

        stop.fill_(0)
        threading.Thread(target=answer).start()
        called(stop, torch.ones(4))
        return growth()

    def fork():
        stop.fill_(0)
        futures.append(forked(stop, torch.ones(4)))

    def join():
        stop.fill_(1)
        futures.pop().wait()

    for _ in kit.loop(call=call, fork=fork, join=join, growth=growth, shorten=kit.shorten):
        kit.train_step(model, optimizer)


def legacy_profiler():
    """Another thread is inside torch's legacy profiler, which the agent has not seen start."""
    from profd import agent

    model, optimizer = kit.small()
    started, over = threading.Event(), threading.Event()

    def profile():
        with torch.autograd.profiler_legacy.profile():
            started.set()
            for _ in range(CAP_S * 100):
                if over.wait(0.01):
                    break
                torch.ones(1).cos()

    (thread := threading.Thread(target=profile)).start()
    started.wait()
    agent.start()
    for _ in kit.loop():
        kit.train_step(model, optimizer)
    over.set()
    thread.join()


def descriptors():
    """`exhaust` takes every file descriptor that is left, until `release`."""
    model, optimizer = kit.small()
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    held, hoarding = [], [False]

    def release():
        hoarding[0] = False
        while held:
            os.close(held.pop())

    def hoard():
        try:
            while hoarding[0]:
                held.append(os.dup(sys.stdin.fileno()))
        except OSError:
            pass

    def exhaust():
        hoarding[0] = True
        hoard()

    for _ in kit.loop(exhaust=exhaust, release=release):
        hoard()
        kit.train_step(model, optimizer)


if __name__ == "__main__":
    kit.main(globals())
