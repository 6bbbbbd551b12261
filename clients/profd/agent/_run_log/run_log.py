"""Notes the training thread's samples and the edges of long steps, since the agent started."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from operator import attrgetter, sub
from time import monotonic_ns, time
from typing import TYPE_CHECKING, Any

from profd.agent._process import stacks
from profd.agent._process.threads import main_ident
from profd.agent._recorders.sampling.sampler import LATE_NS, Round
from profd.agent._run_log import thinning
from profd.agent._run_log.encoding import columns, encode
from profd.agent._shared.paths import is_library
from profd.agent._shared.samples import OTHER_GIL, OWN_GIL, Edge, Seen, Stack, long_step_ns
from profd.agent._steps import input_wait
from profd.agent._steps.history import KEPT_STEPS, History, Step

if TYPE_CHECKING:
    from profd.agent._process.pytorch.grad_mode import GradMode

_EDGES_EVERY_NS = 2_000_000_000
_TYPICAL_STEPS = 31
_PAGE_SAMPLES, _PAGE_EDGES = 400, 800
_LONGEST_GAP_NS = 1_000_000_000
"""A sample that was on time after a longer gap is the first since sampling began again."""
_SAVING_CALLS = ({"torch", "save"}, {"pickle", "dump"}, {"save_file"}, {"save_pretrained"})
_SAVER_DEPTH, _MAX_FUNCTIONS = 6, 1000
_time = attrgetter("time")


class RunLog:
    """The link thread owns it. The job's threads call `start_sampling`, `on_step` and `rest`."""

    def __init__(self, history: History) -> None:
        self.is_sampled = False
        """Whether it always gets samples, and not only under a watch."""
        self.wants_step = False
        """Whether `on_step` must be called for the next step."""
        self.delivered = 0
        """The daemon has had all that came before this time."""
        self._history = history
        self._began = self._edges_noted_at = monotonic_ns()
        self._grad_mode: GradMode | None = None
        self._samples: list[Seen] = []
        self._edges: list[Edge] = []
        self._shared: dict[object, Any] = {}
        """One copy of each stack and frame."""
        self._holders: dict[int, Stack] = {}
        """By a sample's time, the stack of another thread that made it late."""
        self._saves: dict[tuple[str, str], bool] = {}
        self.others_ran_model = False

    def start_sampling(self, grad_mode: GradMode) -> None:
        self._grad_mode, self.is_sampled = grad_mode, True
        self.on_step()
        self.wants_step = True

    def on_step(self) -> None:
        """Needs to hear of only one step from each thread that takes them."""
        if self._grad_mode is not None:
            self._grad_mode.expose()
            self.wants_step = False

    def take(self, found: Round) -> None:
        training, now = self._history.thread or main_ident(), monotonic_ns() - self._began
        for ident, _, _, stack, state in found.samples:
            if ident == training:
                self._add(ident, stack, state, found, now)
            elif found.delay == OTHER_GIL and ident == found.holder:
                self._holders[now] = stack
            elif not (self.others_ran_model or self._history.count):
                self.others_ran_model = any(f[0].endswith("_call_impl") for f in stack)

    def tick(self) -> None:
        behind = self._history.count - (self._edges[-1].step if self._edges else 0)
        if monotonic_ns() - self._edges_noted_at >= _EDGES_EVERY_NS or behind >= KEPT_STEPS // 2:
            self._note_edges()
        if len(self._samples) > thinning.MAX_SAMPLES or len(self._edges) > thinning.MAX_EDGES:
            self._note_edges()
            self._samples, self._edges = thinning.thin(self._samples, self._edges)
            stacks = {seen.stack: seen.stack for seen in self._samples}
            self._shared = {frame: frame for stack in stacks for frame in stack}
            self._shared.update(stacks.items())
            self._holders = dict(list(self._holders.items())[-10:])

    def note_idle_device(self, since: int, until: int, idle: list[tuple[int, int]]) -> None:
        """Between these two monotonic times, the device was busy in all but these spans."""
        edges = [edge - self._began for span in idle for edge in span]
        first, stop = (
            bisect_right(self._samples, t - self._began, key=_time) for t in (since, until)
        )
        for at, seen in enumerate(self._samples[first:stop], first):
            if bisect_right(edges, seen.time) % 2 == 0:
                self._samples[at] = seen._replace(hidden=True)

    def page(self, since: int) -> dict[str, Any]:
        """A `RunLog` message, with what came after this time."""
        now, total_wait = monotonic_ns() - self._began, input_wait.total_ns
        self._note_edges()
        edges = [edge for edge in self._edges if since < edge.time <= now]
        until = edges[_PAGE_EDGES].time if len(edges) > _PAGE_EDGES else now
        samples = self._samples[bisect_right(self._samples, since, key=_time) :]
        samples = samples[: bisect_right(samples, until, key=_time)]
        saving = {function for function, saves in self._saves.copy().items() if saves}
        encoded = encode(samples[:_PAGE_SAMPLES], saving, may_end=True)
        if (count := len(encoded.get("stack", ()))) < len(samples):
            until = samples[count - 1].time
        return {
            "until": until,
            "has_more": until < now,
            "samples": encoded,
            "edges": columns((edge for edge in edges if edge.time <= until), Edge._fields),
            "total_wait": total_wait,
            "is_sampled": self.is_sampled,
            "others_ran_model": self.others_ran_model,
            "began": time() - (monotonic_ns() - self._began) / 1e9,
            "gauges": [{"name": name, "value": v} for name, v in self._history.readings.items()],
        }

    def rest(self) -> Iterator[dict[str, Any]]:
        """The pages that the daemon may lack, at exit.

        The link thread runs on meanwhile. At worst both note an edge, and readers skip the second.
        """
        yield (page := self.page(self.delivered))
        while page["has_more"]:
            yield (page := self.page(page["until"]))

    def during(self, steps: list[Step]) -> list[Seen]:
        """The samples of these steps, which are in a row. A delay goes to the GIL's holder.

        That thread releases the GIL right after its C call, or else as its next function begins.
        The training thread may have run again before us, and be several steps further on.
        """
        start, end = (at - self._began for at in (steps[0].end - steps[0].duration, steps[-1].end))
        found = []
        for seen in self._samples[bisect_right(self._samples, start, key=_time) :]:
            is_inside = steps[0].number <= seen.step <= steps[-1].number
            overlap = min(seen.time, end) - max(seen.time - seen.ns, start)
            if seen.delay and overlap > LATE_NS:
                own = seen.stack if seen.delay == OWN_GIL and is_inside else ()
                found.append(seen._replace(stack=self._holders.get(seen.time, own), ns=overlap))
            elif is_inside and not seen.delay:
                found.append(seen)
            if seen.time > end:
                break
        return found

    def of_steps(self, numbers: set[int], most: int) -> list[Seen]:
        """The latest samples of these steps, newest first."""
        return [seen for seen in reversed(self._samples) if seen.step in numbers][:most]

    def _add(self, ident: int, stack: Stack, state: str, found: Round, now: int) -> None:
        step = self._history.count
        no_grad = self._grad_mode is not None and self._grad_mode.is_off(ident)
        if (shared := self._shared.get(stack)) is None:
            shared = tuple(map(self._shared.setdefault, stack, stack))
            self._shared[shared] = shared
            self._note_saver(ident, stack)
        gap = now - self._samples[-1].time if self._samples else 0
        gap = gap if found.delay or gap < _LONGEST_GAP_NS else 0
        seen = Seen(shared, gap, step, now, found.held, found.delay, no_grad, state=state)
        self._samples.append(seen)

    def _note_saver(self, ident: int, stack: Stack) -> None:
        """`pickle.dump` is on no stack, and an upload may outlast the `torch.save` before it."""
        own = next((f[:2] for f in stack[: -_SAVER_DEPTH - 1 : -1] if not is_library(f[1])), None)
        if own is None or own in self._saves or len(self._saves) >= _MAX_FUNCTIONS:
            return
        if (names := stacks.names_used(ident, *own)) is not None:
            self._saves[own] = any(call.issubset(names) for call in _SAVING_CALLS)

    def _note_edges(self) -> None:
        self._edges_noted_at, last = monotonic_ns(), self._edges[-1].step if self._edges else 0
        marks = self._history.marks(last, at_least=_TYPICAL_STEPS + 1)
        times = [mark[1] for mark in marks]
        lengths = sorted(map(sub, times[1:][-_TYPICAL_STEPS:], times[:-1][-_TYPICAL_STEPS:]))
        # Below the median, so that it holds if every second step evaluates.
        typical = lengths[len(lengths) * 2 // 5] if lengths else 0
        limit = long_step_ns(typical)
        long = [at for at, (start, end) in enumerate(pairwise(times)) if end - start > limit]
        for at in sorted({0, *long, *(at + 1 for at in long), len(marks) - 1} if marks else ()):
            if marks[at][0] > last:
                step, start, total_wait = marks[at][:3]
                self._edges.append(Edge(step, start - self._began, total_wait, typical))
