"""Made-up jobs on a made-up machine, which slows them and notes what a kernel would have."""

from random import Random

from profd.trace import load
from tests.support.sampled_scenes import MAIN, Job
from tests.support.sources import capture, ns

CORES = 2


class OnMachine(Job):
    """One training thread. `waits` and `speed` give a step's figure from its number.

    For each microsecond of work the thread waits `waits` for a core. `speed` multiplies the work.
    """

    def __init__(self, seed=0, waits=0, speed=1, on_device=False):
        super().__init__(on_device)
        self.random = Random(seed)
        self._waits, self._speed = (x if callable(x) else lambda _, x=x: x for x in (waits, speed))
        self.ran, self.queued, self._curve = 0, 0, [(0, 0)]

    def _take(self, length):
        number = len(self.boundaries) - 1
        work = round(length * self._speed(number) * self.random.uniform(0.98, 1.02))
        wait = round(work * self._waits(number))
        self.ran, self.queued = self.ran + work, self.queued + wait
        return work, wait

    def small_calls(self, count=1):
        """Six operators of 20 µs, so many times. The core is lost after them."""
        lost = 0
        for number in range(6 * count):
            work, wait = self._take(20)
            self.run(f"aten::small{number % 6}", work)
            lost += wait
        return self.wait(lost)

    def python(self, length, function="prepare", line=7):
        return self.call(function, sum(self._take(length)), line=line)

    def multiply(self, length):
        return self.compute("aten::mm", sum(self._take(length)), [MAIN])

    def sleep(self, length, state="sleep"):
        return self.call("rest", max(length, 0), state, line=20) if length > 0 else self

    def end_step(self):
        self._curve.append((self.now, self.ran))
        return super().end_step()

    def steps(self, step, count=36):
        for number in range(count):
            step(self, number)
            self.end_step()
        return self

    def trace(self, folder, curve=True, history=(), threads=1, **usage):
        """With any wait, other processes fill the cores, unless `usage` says who does."""
        seconds, ran = self.now / 1e6, self.ran / 1e6
        idle = 0 if self.queued else CORES * seconds - ran
        noted = {"seconds": seconds, "cores": CORES, "user_s": ran, "running_s": ran}
        noted |= {"runnable_s": self.queued / 1e6, "idle_s": idle, "children_s": 0}
        noted |= {name: cores * seconds for name, cores in usage.items()}
        facts = {"usage": noted, "threads": threads}
        if curve:
            at, ran = zip(*self._curve, strict=True)
            facts["cpu_curve"] = {"at_us": [ns(each) // 1000 for each in at], "ran_us": ran}
        lines = self.span_lines(history, **facts)
        first = 101 + len(history)
        lines = [{**x, "n": first + x["n"]} if x["t"] == "step" else x for x in lines]
        return load(capture(folder, lines, self.events))
