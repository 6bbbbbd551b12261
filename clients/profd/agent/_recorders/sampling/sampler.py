"""The agent's one sampler of stacks. It notes what each thread was doing, and tells its takers."""

import os
import posix
import sys
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic_ns, thread_time_ns, time_ns
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

from profd.agent._process import stacks, threads
from profd.agent._process.descriptors import Descriptor
from profd.agent._recorders.sampling import gil_delay
from profd.agent._shared.samples import OWN_GIL, PAUSED, Stack

if TYPE_CHECKING:
    from profd.agent._recorders.sampling.gil import Gil

LATE_NS = 40_000_000
"""A sample that is later than this was held up, and not merely scheduled late."""
_OTHERS_AT_ONCE = 8
_LONG_CALL_NS = 1_000_000
_LONG_CALL_SWITCHES = 4
_LONGEST_SWITCH_S = 0.1
"""A job that sets a longer switch interval does not want its threads to be interrupted."""
_GOLDEN_RATIO = 0.6180339887498949

Thread = tuple[int, int]
"""A thread's ident and its native id. Both are zero for none."""


class Sample(NamedTuple):
    ident: int
    tid: int
    name: str
    stack: Stack
    state: str
    """As docs/dev/formats.md names it."""


class Round(NamedTuple):
    """The threads' stacks at one moment."""

    time: int
    """In Unix nanoseconds."""
    held: int
    """For so long after that a call kept the GIL, and so no stack changed."""
    samples: list[Sample]
    """The thread that matters comes first."""
    delay: str = ""
    """Why it was later than `LATE_NS`, from `gil_delay`."""
    holder: int = 0
    """The ident of the thread that held the GIL, if that is known."""
    is_extra: bool = False
    """It was taken after a delay that began while the link thread was doing something else."""

    def times(self, interval: int, most: int) -> range:
        """The moments at which a sampler that needs no GIL would have seen these stacks."""
        return range(self.time, self.time + max(self.held, 1), max(interval, self.held // most))


class Taker(Protocol):
    def interval_ns(self) -> int:
        """The mean time that it wants between two samples, or zero if it wants none."""

    def thread(self) -> Thread:
        """The one that matters. While there is none, it gets no samples."""

    def take(self, found: Round) -> None: ...


class Sampler:
    """Only the link thread uses it, in place of its own wait."""

    gil: "ClassVar[Gil | None]" = None
    """Without it, samples favour the lines that release the GIL, and know only long waits."""

    def __init__(self) -> None:
        self.takers: Sequence[Taker] = ()
        """The first one that has a thread says which matters."""
        self.cost_ns = 0.0
        """The CPU time of a recent sample, with that of its takers."""
        self._due = self._count = 0
        self._credits: dict[Taker, float] = {}
        self._file: tuple[int, Descriptor | None] = (0, None)
        """A native id, and the file in which the kernel says what that thread is waiting for."""
        self._clocks = gil_delay.read({})
        self._stacks: dict[int, Stack] = {}
        """Of the other threads, until they run again."""

    def wait(self, socket: int, seconds: float) -> bool:
        """Wait for about this long, or until the socket is readable, and return whether it is."""
        end, has_waited = monotonic_ns() + int(seconds * 1e9), False
        while wanted := {taker: ns for taker in self.takers if (ns := taker.interval_ns())}:
            interval, now = min(wanted.values()), monotonic_ns()
            if not has_waited:
                self._catch_up(wanted, 5 * LATE_NS)  # the link thread's own work takes some time
            if not 0 < self._due - now <= 1.5 * interval:
                # Never at once: we have the GIL now because the job is at a line that releases it.
                self._due = monotonic_ns() + self._next_interval(interval)
            # The link thread's tick moves to a sample if one is near: each waking costs the job.
            if has_waited and self._due > end + interval / 2:
                return False
            if self._due > end + interval / 2:
                is_readable = threads.readable(socket, seconds)
            else:
                is_readable = self._wait_and_sample(socket, wanted)
            self._catch_up(wanted, LATE_NS)
            if is_readable or monotonic_ns() >= end - interval / 2:
                return is_readable
            has_waited = True
        self._due = 0
        self.close()
        return threads.readable(socket, max(end - monotonic_ns(), 0) / 1e9)

    def sample_now(self, taker: Taker) -> None:
        """For one that must not be left with no sample. It favours lines that release the GIL."""
        if (thread := taker.thread())[0]:
            taker.take(self._sample(thread, time_ns(), None))

    def close(self) -> None:
        (_, file), self._file = self._file, (0, None)
        if file is not None:
            file.close()

    def _next_interval(self, mean: int) -> int:
        """Uneven intervals keep in step with no period of the job's."""
        self._count += 1
        return int(mean * (0.5 + self._count * _GOLDEN_RATIO % 1))

    def _wait_and_sample(self, socket: int, wanted: dict[Taker, int]) -> bool:
        began, takers = thread_time_ns(), self._takers_due(wanted)
        ident, tid = thread = takers[0].thread() if takers else (0, 0)
        left = max(self._due - monotonic_ns(), 0)
        due, moment = time_ns() + left, None
        if self.gil is None or not ident or sys.getswitchinterval() > _LONGEST_SWITCH_S:
            if threads.readable(socket, left / 1e9):
                return True
        elif (moment := self.gil.wait(socket, left, self._system_call_file(tid))) is None:
            return True
        self._due = 0
        if takers and takers[0].thread() == thread:
            found = self._sample(thread, due, moment)
            for taker in takers:
                taker.take(found)
            if not found.delay:
                self.cost_ns += (thread_time_ns() - began - self.cost_ns) / 8
            if moment is not None and not moment[2] and (file := self._file[1]) and not file.intact:
                self._file = (0, None)  # the job has closed it
        return False

    def _takers_due(self, wanted: dict[Taker, int]) -> list[Taker]:
        """One that wants fewer samples than another gets its share of them."""
        shortest, credits = min(wanted.values()), self._credits
        self._credits = {t: credits.get(t, 0) % 1 + shortest / ns for t, ns in wanted.items()}
        return [taker for taker in wanted if self._credits[taker] >= 1 and taker.thread()[0]]

    def _catch_up(self, wanted: dict[Taker, int], patience: int) -> None:
        """After C code has held the GIL, any wait would let the job leave that line."""
        if self._due and (late := monotonic_ns() - self._due) > patience:
            self._due = 0
            if takers := [taker for taker in wanted if taker.thread()[0]]:
                found = self._sample(takers[0].thread(), time_ns() - late, None)
                for taker in takers:
                    taker.take(found._replace(is_extra=True))

    def _sample(self, thread: Thread, due: int, moment: tuple[int, int, str] | None) -> Round:
        """`moment` has the time, the GIL's holder and the thread's state, if they were timed."""
        (ident, tid), listed, now = thread, threads.listed(), time_ns()
        before, self._clocks = self._clocks, gil_delay.read({**listed, ident: (tid, "")})
        delay, suspect = "", 0
        if now - due > LATE_NS:
            delay, suspect = gil_delay.cause(before, self._clocks, now - due, ident)
        if moment is None:
            time, holder, state = self._judge_by_clocks(ident, due, now, before)
        else:
            time, holder, state = moment
        held = max(now - time, 0) if holder or moment is None else 0
        if delay == PAUSED and moment is None:
            time, held = now, 0
        if holder == ident and state in ("", "run", "gil"):
            state = "python"
        in_long_call = held > _LONG_CALL_NS and holder in (ident, 0)
        stack = stacks.stack_of(ident, before_entry=in_long_call)
        samples = [Sample(ident, tid, listed.get(ident, (0, ""))[1], stack, state)]
        samples += self._other_threads(listed, ident, holder, suspect, before)
        holder = (holder or suspect) if delay == OWN_GIL else (suspect or holder)
        return Round(time, held, samples, delay, holder)

    def _judge_by_clocks(
        self, ident: int, due: int, now: int, before: gil_delay.Reading
    ) -> tuple[int, int, str]:
        """With no native library, only a long call and a long wait can be told."""
        switch = sys.getswitchinterval() * 1e9
        if now - due > _LONG_CALL_SWITCHES * switch:
            return due, 0, ""
        # The thread has not run since the last sample, although the GIL was to be had.
        has_run = self._clocks.threads.get(ident) != before.threads.get(ident, -1)
        return now, 0, "" if has_run or now - due >= switch else "sleep"

    def _other_threads(
        self,
        listed: dict[int, tuple[int, str]],
        training: int,
        holder: int,
        suspect: int,
        before: gil_delay.Reading,
    ) -> list[Sample]:
        clocks, used = self._clocks, self._clocks.threads
        known = {i: s for i, s in self._stacks.items() if used.get(i) == before.threads.get(i, -1)}
        others = [ident for ident, (tid, _) in listed.items() if tid and ident != training]
        if len(others) > _OTHERS_AT_ONCE:
            turn = self._count * _OTHERS_AT_ONCE % len(others)
            others = others[turn:] + others[:turn]
            others.sort(key=lambda other: other not in (holder, suspect))
        found = []
        for ident in others[:_OTHERS_AT_ONCE]:
            if ident not in known:
                known[ident] = stacks.stack_of(ident, before_entry=ident == suspect)
            ran = used.get(ident, 0) - before.threads.get(ident, used.get(ident, 0))
            state = "run" if 4 * ran > clocks.time - before.time else ""
            state = "python" if ident == holder else state
            found.append(Sample(ident, *listed[ident], known[ident], state))
        self._stacks = known
        return found

    def _system_call_file(self, tid: int) -> Descriptor | None:
        if self._file[0] != tid:
            self.close()
            self._file = (tid, None)
            with suppress(OSError):
                path = f"/proc/self/task/{tid}/syscall"
                self._file = (tid, Descriptor(posix.open(path, os.O_RDONLY)))
        return self._file[1]
