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
from profd.trace._diff import cores, periods
from profd.trace._diff.means import Floats, Mean, Trials, margin
from profd.trace._diff.speed import Speed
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
        self.period = periods.find(self._own_lengths(cores.measure(ranks, every_rank, 0), 0))
        steps = min(samples, SLICES) if self.sampled else max(len(r.lengths) for r in ranks)
        self.stretches = periods.cut(steps, self.period)
        self.tallies = Tallies(ranks, self.stretches, self.sampled)
        first = steps % self.stretches.period
        load = cores.measure(ranks, every_rank, first)
        self.knows_load, self.load = load is not None, load or cores.unknown(ranks)
        partly = self.has_operators and not all(rank.has_operators.all() for rank in ranks)
        self.has_picked_steps = partly and self.period > 1
        """Its steps differ, and only some have operators. Those say nothing of the others."""
        self.speed = Speed(ranks, self.stretches, is_fair=not self.has_picked_steps)
        self.trials, self.step = self._steps(self._own_lengths(load, first))
        """As long as they were measured, but without the spread that the machine gave them."""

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

    def _own_lengths(self, load: cores.Load | None, first: int) -> Floats:
        lengths = self.with_history
        if load is None or not len(self.lengths):
            return lengths
        first += len(lengths) - len(self.lengths)
        return lengths * cores.own_shares(self.ranks[0], load, lengths, first)

    def _steps(self, own: Floats) -> tuple[Trials, Mean]:
        trials = self.tallies.trials("step", self.tallies.of(STEP))
        if count := len(self.lengths):
            sums = partial(self.stretches.sums, np.arange(len(self.stretches.of_step))[:count])
            ms = trials.ms * sums(own[-count:]) / np.maximum(sums(self.lengths), 1e-9)
            ms /= np.exp(self.speed.by_stretch * self.load.running)
            trials = Trials(ms * trials.ms.sum() / max(ms.sum(), 1e-9), trials.steps)
        mean = trials.mean()
        if self.stretches.period == 1 or mean.freedom + 1 >= _ENOUGH_PERIODS:
            return trials, mean
        # A window of a period or two has little spread of its own. The periods before it lend one.
        own = own[-2 * _ENOUGH_PERIODS * self.period :]
        stretches, steps = periods.cut(len(own), self.period), np.arange(len(own))
        wider = Trials(stretches.sums(steps, own), stretches.sums(steps)).mean()
        if wider.freedom <= mean.freedom or not wider.value:
            return trials, mean
        variance = wider.logarithm().variance * (wider.freedom + 1) / (mean.freedom + 1)
        lent = Mean(mean.value, variance * mean.value**2, wider.freedom)
        # They have no yardstick, so the window's own spread can still be the better guide.
        return trials, min((mean, lent), key=margin) if mean.freedom + 1 >= MIN_STEPS else lent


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
