"""Made-up jobs as the agent records them: with stack samples, an autograd graph and facts."""

from contextlib import contextmanager

from profd.model import Options
from profd.trace import load, summarize
from tests.support.gpu_scenes import GEMM, Gpu
from tests.support.scenes import NODE
from tests.support.sources import PID, capture, device, flow, manifest, ns, steps, target

TORCH = "/env/site-packages/torch"
MAIN = ["main", "/job/train.py", 10]
LAYER = ["Module._call_impl", f"{TORCH}/nn/modules/module.py", 1]
BACKWARD = ["backward", f"{TORCH}/autograd/graph.py", 1]
UPDATE = ["AdamW.step", f"{TORCH}/optim/adamw.py", 1]
FETCH = [
    ["__next__", f"{TORCH}/utils/data/dataloader.py", 1],
    ["fetch", f"{TORCH}/utils/data/_utils/fetch.py", 1],
]
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
BUSY = {"seconds": 2, "cores": 2, "user_s": 1, "running_s": 1, "runnable_s": 1}


def own(function, line=7):
    return [function, "/job/train.py", line]


class Job(Gpu):
    """Everything is sampled, once a millisecond."""

    by_events = False

    def __init__(self, on_device=False):
        super().__init__()
        self.on_device, self.facts, self._nodes = on_device, {}, []

    def sample(self, length, frames, state="run", tid=PID):
        self.lines.append({"t": "stack", "id": len(self.lines), "frames": frames})
        sample = {"t": "sample", "stack": len(self.lines) - 1, "tid": tid, "state": state}
        times = range(min(500, length // 2), length, max(1000, length // 50))
        self.lines += [{**sample, "time": ns(self.now + at)} for at in times]
        return self

    def call(self, function, length, state="python", line=7, above=(MAIN,)):
        return self.sample(length, [*above, own(function, line)], state).wait(length)

    def compute(
        self, name, length, frames=(MAIN, LAYER), learns=False, times=1, kernel=GEMM, **args
    ):
        """Run an operator, on the device if there is one. If it `learns`, backward has a node."""
        self.sample((20 if self.on_device else length) * times, list(frames))
        for _ in range(times):
            if learns:
                self._nodes.append((len(self.events), length, kernel))
                self.events.append(flow("s", len(self.events), self.now, "fwdbwd"))
            self.launch(kernel, length, name, **args) if self.on_device else self.run(
                name, length, **args
            )
        return self

    def backward(self, above=(MAIN,), node=NODE):
        """Each node takes twice as long as its operator."""
        lengths = [20 if self.on_device else 2 * length for _, length, _ in self._nodes]
        self.sample(sum(lengths), [*above, BACKWARD])
        while self._nodes:
            number, length, kernel = self._nodes.pop()
            self.events.append(flow("f", number, self.now, "fwdbwd"))
            self.launch(kernel, 2 * length, node) if self.on_device else self.run(node, 2 * length)
        return self

    def passes(self, above=(MAIN,)):
        """A forward and a backward of 9 ms in all, with a graph that joins them."""
        return self.compute("aten::linear", 3000, [*above, LAYER], learns=True).backward(above)

    def learn(self, above=(MAIN,)):
        """A step of 10 ms ends with this."""
        self.sample(3000, [*above, LAYER]).run("aten::mm", 3000)
        self.sample(7000, [*above, BACKWARD]).run(NODE, 7000)
        return self.end_step()

    @contextmanager
    def updating(self):
        with self.within("Optimizer.step#AdamW.step"):
            yield self

    def noting(self, **facts):
        self.facts.update(facts)
        return self

    def span_lines(self, history=(), **facts):
        before = {"last_step": 100 + len(history), "duration_us": list(history)}
        facts = {"threads": 1, "timed_samples": True, "history": before, **self.facts, **facts}
        return [*steps(*self.boundaries), *self.lines, {"t": "facts", "facts": facts}]

    def as_past_steps(self, folder, *details, **named):
        recorded = target(folder, *self.with_events(*details, **named))
        return manifest(folder, recorded, options=Options(last_steps=9))

    def recorded(self):
        return self.with_events() if self.by_events else (self.span_lines(), self.events)

    def with_events(self, has_operators=lambda: True, known_from=0):
        """Its span log and its events, with the device's in place of kernels and their launches."""
        lines = [
            {**line, "operators": has_operators()} if line["t"] == "step" else line
            for line in self.span_lines()
        ]
        work = sorted((e["ts"], e["ts"] + e["dur"]) for e in self.events if e["cat"] in _ON_DEVICE)
        edges, free = [], known_from
        for start, end in [*work, (self.now, self.now)]:
            edges += [free, start] if start > free else []
            free = max(free, end)
        offsets = [int(edge - known_from) for edge in (*edges, free)]
        lines += [
            device(requested=False),
            {"t": "idle", "since": ns(known_from), "edges_us": offsets},
        ]
        on_host = [e for e in self.events if e["cat"] not in (*_ON_DEVICE, "cuda_runtime")]
        return lines, on_host

    def answer(self, folder, history=(), normal_step_ms=None, **facts):
        lines = self.span_lines(history, **facts)
        return summarize(load(capture(folder, lines, self.events, normal_step_ms=normal_step_ms)))


def job(step, times=10, on_device=False):
    made = Job(on_device)
    for number in range(times):
        step(made, number)
    return made
