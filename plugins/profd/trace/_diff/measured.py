"""Everything that is measured of one side, before the other is looked at."""

from __future__ import annotations

from functools import partial
from itertools import zip_longest

import numpy as np

from profd.model import NotFound
from profd.trace._analysis.calls import read_calls
from profd.trace._analysis.lines import with_stacks
from profd.trace._analysis.pace import Pace
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.ranks import active_ranks, rank_times
from profd.trace._analysis.thresholds import MIN_STEPS
from profd.trace._diff import cores, periods, speed
from profd.trace._diff.means import Floats, Mean, Trials
from profd.trace._diff.tallies import SLICES, STEP, Tallies
from profd.trace._findings.answer import Accounts, answer
from profd.trace._findings.failures import Failures
from profd.trace._model import Trace

_ENOUGH_PERIODS = 5


class Measured:
    def __init__(self, trace: Trace, wanted: int | None) -> None:
        """`wanted` is a rank's number or its pid. Without one, all ranks are pooled."""
        callees, _, calls = read_calls(trace)
        every_rank = rank_times(trace, callees, calls)
        self.ranks = ranks = active_ranks(_select(every_rank, wanted))
        self.sampled = bool(ranks) and all(rank.only_sampled for rank in ranks)
        samples = max((len(rank.samples) for rank in ranks), default=0)
        if not ranks or (self.sampled and not samples):
            raise NotFound("One of the captures holds no sample. Sample the job again.")
        self.numbered_steps = sum(len(rank.numbers) for rank in ranks)
        self.has_operators = any(rank.has_operators.any() for rank in ranks)
        self.has_enough_steps = min(len(rank.numbers) for rank in ranks) >= MIN_STEPS
        self.has_enough_steps |= self.sampled and samples >= SLICES
        self.by_clock = any(rank.by_clock for rank in ranks)

        self.lengths = _slowest_lengths(ranks)
        """In milliseconds and in order."""
        self.with_history = np.append(_history(ranks[0]), self.lengths)
        self.period = periods.find(self.with_history)
        steps = min(samples, SLICES) if self.sampled else max(len(r.lengths) for r in ranks)
        self.stretches = periods.cut(steps, self.period)
        self.tallies = Tallies(ranks, self.stretches, self.sampled)
        self.trials = self.tallies.trials("step", self.tallies.of(STEP))
        self.step = self._mean_step()
        self.load = cores.measure(ranks, every_rank)
        self.prices = speed.prices(ranks)

        self.failures = Failures()
        made: Accounts = {}
        self.verdict, found, *_ = answer(ranks, self.failures, made)
        for account in with_stacks(ranks, made):
            self.failures.attempt("the functions", partial(self.tallies.add_code, account), None)
        if wanted is not None:  # whether a rank is late shows only beside the others
            chosen = {None, *(rank.rank.number for rank in ranks)}
            found = answer(every_rank, self.failures, {}).findings
            found = tuple(each for each in found if each.rank in chosen)
        self.findings = found

    def _mean_step(self) -> Mean:
        """A window of a period or two has no spread of its own. The periods before it lend one."""
        own = self.trials.mean()
        if self.stretches.period == 1 or own.freedom + 1 >= _ENOUGH_PERIODS:
            return own
        lengths = self.with_history[-_ENOUGH_PERIODS * self.period :]
        stretches, steps = periods.cut(len(lengths), self.period), np.arange(len(lengths))
        wider = Trials(stretches.sums(steps, lengths), stretches.sums(steps)).mean()
        if wider.freedom <= own.freedom:
            return own
        variance = wider.logarithm().variance * (wider.freedom + 1) / (own.freedom + 1)
        return Mean(own.value, variance * own.value**2, wider.freedom)


def _slowest_lengths(ranks: list[RankTime]) -> Floats:
    """The slowest rank's time for each step, so that a stall counts once however many share it."""
    by_rank = [rank.lengths.tolist() for rank in ranks if rank.numbers]
    return np.array([max(step) / 1e6 for step in zip_longest(*by_rank, fillvalue=0)], np.float64)


def _history(rank: RankTime) -> Floats:
    """The steps before the first, each in its place. One that was not seen has the usual length."""
    before, history = Pace(rank).before / 1e6, rank.facts.history
    unseen = rank.numbers[0] - history.last_step - 1 if rank.numbers else -1
    if rank.runs_ahead or not 0 <= unseen < len(before):
        return np.zeros(0)
    return np.append(before, np.full(unseen, np.median(before)))


def _select(ranks: list[RankTime], wanted: int | None) -> list[RankTime]:
    if wanted is None:
        return ranks
    chosen = [rank for rank in ranks if rank.rank.number == wanted]
    if chosen := chosen or [rank for rank in ranks if rank.rank.pid == wanted]:
        return chosen
    labels = ", ".join(rank.label for rank in ranks[:16]) + (", …" if len(ranks) > 16 else "")
    raise NotFound(f"The trace has no rank {wanted}. It has {labels}.")
