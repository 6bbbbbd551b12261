"""Keeps a warm launch of each command ready: side by side if both fit, else one at a time."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import TypeVar

from profd.agent._process import limits
from profd.client._compare.launch import Failed, Launch, OutOfTime
from profd.client._compare.reports import Grant, Report
from profd.client._compare.workshop import Workshop
from profd.model import ProfdError
from profd.model._text import plural

T = TypeVar("T")

LETTERS = "AB"
_ROOM = 1.3
"""The other command may need this much more than the first has taken."""
_NO_STEP = (
    "A step ends with an optimizer's update, in a Python of this host. A job with no optimizer "
    "can call profd.agent.step() in its loop."
)


class CommandError(ProfdError):
    def __init__(self, message: str, output: str) -> None:
        end = f"The end of its output:\n{output}" if output.strip() else "It printed nothing."
        super().__init__(f"{message} {end}")


@dataclass
class Side:
    command: str
    launch: Launch | None = None
    warm_up: Report | None = None
    """Of its first launch."""
    losses: list[dict[int, float]] = field(default_factory=list)
    """Of each launch."""
    start_s: float = 0.0
    """How long its last launch took to warm up."""


class Sides:
    def __init__(
        self,
        commands: Sequence[str],
        shop: Workshop,
        warmup: int,
        deadline: float,
        one_at_a_time: bool,
        on_message: Callable[[str], None],
    ) -> None:
        self.a, self.b = self.both = [Side(command) for command in commands]
        self.one_at_a_time, self.deadline, self.warmup = one_at_a_time, deadline, warmup
        self.warnings: list[str] = []
        self.launches = 0
        self.fewest_steps = inf
        """That a launch has taken after its warm-up, of those that have ended by themselves."""
        self._shop, self._on_message = shop, on_message
        self._rounds = 0

    def each(self, action: Callable[[Launch], T]) -> tuple[T, T]:
        """The order is AB, then BA, so that a steady drift of the machine cancels out."""
        order = (0, 1) if self._rounds % 2 == 0 else (1, 0)
        self._rounds += 1
        while True:
            found, at = {}, 0
            try:
                for at in () if self.one_at_a_time else order:
                    if self.one_at_a_time or not self._fits_beside(self.both[1 - at]):
                        break
                    self._ready(at)
                for at in sorted(order, key=lambda at: self.both[at].launch is None):
                    found[at] = action(self._ready(at))
                    if self.one_at_a_time:
                        self.close()
            except Failed:
                self._on_failure(at)
                continue
            if any(side.launch and side.launch.has_ended for side in self.both):
                self.close()
            return found[0], found[1]

    def run_a_again(self, until: int) -> None:
        """For its losses."""
        self.close()
        try:
            if (launch := self._ready(0)).step < until:
                launch.run(Grant(until, losses=True))
        except Failed:
            self._on_failure(0)

    @property
    def start_s(self) -> float:
        """How long it will take to have both ready."""
        return sum(side.start_s for side in self.both if side.launch is None)

    def close(self) -> None:
        for side in self.both:
            launch, side.launch = side.launch, None
            if launch is not None:
                if launch.has_ended:
                    self.fewest_steps = min(self.fewest_steps, launch.step - self.warmup)
                launch.close()

    def _ready(self, at: int) -> Launch:
        side = self.both[at]
        if side.launch is not None:
            return side.launch
        self._on_message(f"Starting {LETTERS[at]}{' again' if side.losses else ''}")
        self.launches += 1
        began, stem = time.monotonic(), self._shop.folder / str(self.launches)
        side.launch = launch = Launch(side.command, self._shop.environment(), stem, self.deadline)
        side.losses.append(launch.losses)
        try:
            reports = launch.run(Grant(self.warmup, batches=True, losses=True))
        except OutOfTime:
            if side.warm_up is not None:
                raise
            done = "had not warmed up" if launch.trainers else "had taken no step"
            advice = "Give it longer with --timeout." + ("" if launch.trainers else f" {_NO_STEP}")
            raise self._error(at, f"{done} when the time was up. {advice}") from None
        if launch.has_ended and not launch.step:
            raise self._error(at, f"ended without taking a step. {_NO_STEP}")
        if launch.has_ended:
            needed = f"Timing begins after {self.warmup}, which --warmup sets."
            raise self._error(at, f"ended after only {plural(launch.step, 'step')}. {needed}")
        side.warm_up, side.start_s = side.warm_up or reports[0], time.monotonic() - began
        return launch

    def _fits_beside(self, other: Side) -> bool:
        if all(side.launch for side in self.both) or not (other.launch and other.warm_up):
            return True
        if (1 + _ROOM) * other.warm_up.device_share > 1:
            self._separate("Two of them would not fit in the device's memory")
        elif _ROOM * other.launch.family.resident_bytes() > limits.free_bytes():
            self._separate("Two of them would not fit in memory")
        return not self.one_at_a_time

    def _on_failure(self, at: int) -> None:
        """They may have clashed over a port, a lock or memory, so it gets a chance alone."""
        launch = self.both[at].launch
        assert launch is not None and launch.status is not None
        if self.both[1 - at].launch is None:
            # A shell gives its child's signal as 128 more.
            number = -launch.status if launch.status < 0 else launch.status - 128
            name = signal.strsignal(number) if number in signal.valid_signals() else None
            end = f"with status {launch.status}" + (f" ({name.lower()})" if name else "")
            raise self._error(at, f"failed {end}.") from None
        self.close()
        self._separate(f"{LETTERS[at]} failed beside {LETTERS[1 - at]}")

    def _separate(self, why: str) -> None:
        self.one_at_a_time = True
        self.warnings.append(f"{why}, so they ran one at a time, which takes longer")
        self._on_message(f"{why}, so they will run one at a time")

    def _error(self, at: int, what: str) -> CommandError:
        launch = self.both[at].launch
        return CommandError(
            f"{LETTERS[at]} {what}", launch.family.end_of_output() if launch else ""
        )
