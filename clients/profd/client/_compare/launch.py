"""One run of one command. It is frozen, except in the turns that it is granted."""

from __future__ import annotations

import selectors
import socket
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from profd.agent._shared.protocol import TURNS
from profd.client._compare.family import Family
from profd.client._compare.reports import Grant, Report, Trainer

_LAG_S = 5.0
_LAG_TURNS = 10
"""A rank that lags by more than both does not step with the others, or waits for one of them."""


class OutOfTime(Exception):
    pass


class Failed(Exception):
    """The command has ended with a status other than zero."""


class Launch:
    def __init__(
        self, command: str, environment: Mapping[str, str], stem: Path, deadline: float
    ) -> None:
        """Its files are named after `stem`."""
        self.step = 0
        """The next one."""
        self.status: int | None = None
        self.has_ended = False
        self.losses: dict[int, float] = {}
        self.trainers: list[Trainer] = []
        self._deadline = deadline
        with ExitStack() as stack:
            self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.bind(path := f"{stem}.sock")
            self._listener.listen(socket.SOMAXCONN)
            self._selector = stack.enter_context(selectors.DefaultSelector())
            self._connections = stack.enter_context(ExitStack())
            # The last to be entered ends first: a job that loses its connection kills itself.
            self.family = Family(
                ["/bin/sh", "-c", command], {**environment, TURNS: path}, stem.with_suffix(".out")
            )
            stack.callback(self.family.close)
            self._selector.register(self._listener, selectors.EVENT_READ)
            self._selector.register(self.family.status_pipe, selectors.EVENT_READ)
            self.close = stack.pop_all().close

    def run(self, grant: Grant) -> list[Report]:
        """One turn, or what there was of it. Returns each rank's report, the lowest first."""
        self.family.thaw()
        for trainer in self.trainers:
            trainer.grant(grant)
        ended = self._await_ranks(grant)
        self.family.freeze()
        ranks = sorted((*self.trainers, *ended), key=_rank)
        reports = [trainer.report for trainer in ranks if trainer.report]
        if reports:
            self.step = reports[0].step
            for report in filter(None, (ranks[0].first, reports[0])):
                first = report.step - len(report.losses)
                numbered = enumerate(report.losses, first)
                self.losses.update((step, float(loss)) for step, loss in numbered if loss)
        if self.status:
            raise Failed
        return reports

    def _await_ranks(self, grant: Grant) -> list[Trainer]:
        """Returns those that have ended. Only the command's status says if they did so well."""
        began, patience = time.monotonic(), self._deadline
        ended: list[Trainer] = []
        while self.status is None:
            held = [each for each in self.trainers if each.report and not each.report.is_last]
            if held and len(held) == len(self.trainers) and not ended:
                break
            now = time.monotonic()
            if now >= self._deadline:
                raise OutOfTime
            if held and now >= patience:
                if ended:  # and the command has gone on to another job
                    self.has_ended = True
                    break
                self._release_some(held)
                patience = self._deadline
                continue
            if held:
                patience = min(patience, now + max(_LAG_S, _LAG_TURNS * (now - began)))
            for key, _ in self._selector.select(max(min(patience - now, 1), 0.01)):
                if key.fileobj is self._listener:
                    self._accept()
                elif key.data is None:
                    self.status, self.has_ended = self.family.read_status(), True
                elif key.data in self.trainers:
                    self._read(key.data, grant, ended)
        return ended

    def _accept(self) -> None:
        trainer = Trainer(self._connections.enter_context(self._listener.accept()[0]))
        self.trainers.append(trainer)
        self._selector.register(trainer.connection, selectors.EVENT_READ, trainer)

    def _read(self, trainer: Trainer, grant: Grant, ended: list[Trainer]) -> None:
        if not trainer.read():
            self._forget(trainer)
            ended.append(trainer)
        elif (report := trainer.report) and not report.is_last and report is trainer.first:
            if ended and not self.step:  # they only came before it, as in `a.py && b.py`
                ended.clear()
            if report.rank is None and trainer is not self.trainers[0]:
                self._release(trainer)
            elif report.step < grant.until and not ended:
                trainer.grant(grant)

    def _release_some(self, held: list[Trainer]) -> None:
        """The lowest rank stays. If it is not held yet, it may be waiting for those that are."""
        leader = min(self.trainers, key=_rank)
        for trainer in list(self.trainers):
            if (trainer in held) != (leader in held):
                self._release(trainer)

    def _release(self, trainer: Trainer) -> None:
        trainer.grant(None)
        self._forget(trainer)

    def _forget(self, trainer: Trainer) -> None:
        self._selector.unregister(trainer.connection)
        self.trainers.remove(trainer)


def _rank(trainer: Trainer) -> int:
    return (trainer.first and trainer.first.rank) or 0
