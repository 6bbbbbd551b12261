"""Runs every rule on an account, settles their claims, and ranks what is left."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from importlib import import_module

from profd.model._records import is_past
from profd.trace._analysis.account import Account
from profd.trace._analysis.slices import ON_CORE, Slice, State, total
from profd.trace._analysis.thresholds import MIN_SAMPLES, MIN_STEPS, MOST, STALL_NS, TIME_SLICE_NS
from profd.trace._findings import rules as package
from profd.trace._findings.failures import Failures
from profd.trace._findings.moments import main_step
from profd.trace._findings.rule import KINDS_OF_JOB, Claim, Need, Rule, Tier
from profd.trace._findings.wording import share_text, time_text

DISTORTED = 1.3
"""The gains in a window whose steps are this much slower than the job's own are scaled back."""


@cache
def all_rules() -> tuple[Rule, ...]:
    names = (f"{package.__name__}.{each.name}" for each in pkgutil.iter_modules(package.__path__))
    values = (value for name in names for value in vars(import_module(name)).values())
    return tuple(dict.fromkeys(value for value in values if isinstance(value, Rule)))


class Judgement:
    def __init__(self, account: Account, failures: Failures) -> None:
        self.account = account
        self.found: list[Claim] = []
        """What is new first, and then the largest gain. Each has its `saves`."""
        self.doubts: list[Claim] = []
        """What has happened only once, or the like. `saves` is all of its time."""
        self.scale = _distortion(account)
        self._step = account.job_step
        """The job's mean step, in which a rare cost counts only as often as it comes."""
        self._taken: set[Slice] = set()

        unmet = {need for need in Need if not need.is_met(account)}
        rules = [rule for rule in all_rules() if unmet.isdisjoint({*rule.needs} & {*KINDS_OF_JOB})]
        self.lacks = [need for need in Need if need in unmet and need not in KINDS_OF_JOB]
        self.unchecked = sorted({rule.topic for rule in rules if unmet.intersection(rule.needs)})
        self.checked = sorted({rule.topic for rule in rules}.difference(self.unchecked))
        for tier in Tier:
            view, claims = account.without(self._taken), list[Claim]()
            for rule in rules:
                if rule.tier is tier and unmet.isdisjoint(rule.needs):
                    part = f"the check {rule.check.__name__!r}"
                    claims += failures.attempt(part, partial(_claims, rule, view), [])
            for claim in sorted(claims, key=lambda each: -self._gain(each)):
                self._settle(claim)
            self.found = [each for each in self.found if self._is_significant(each)]
        options = account.rank.rank.options
        if options and is_past(options) and any(each.kind != "unclear" for each in self.doubts):
            # Past steps are asked for because of their stall, and not the machine's steady load.
            self.found = [each for each in self.found if not (each.on_machine and each.saves)]
        if limits := [each.saves or 0 for each in self.found if each.is_limit]:
            self.found = [replace(c, saves=min(c.saves or 0, *limits)) for c in self.found]
        self.found.sort(key=lambda each: (not each.is_new, -(each.saves or 0), not each.is_limit))

    def _settle(self, claim: Claim) -> None:
        if claim.saves is None:
            kept = [each for each in claim.slices if each not in self._taken]
            if not kept or total(kept) < MOST * total(claim.slices):
                return
            claim = replace(claim, slices=kept)
            if not claim.removes:
                self._taken.update(kept)
            elif weighed := self._weigh(claim):
                self._taken.update(kept)
                (self.doubts if weighed.doubtful else self.found).append(weighed)
            return
        if claim.step is None:
            claim = replace(claim, saves=claim.saves * self.scale)
        self.found.sort(key=lambda each: -(each.saves or 0))
        for at, other in enumerate(self.found if claim.refine else ()):
            if claim.refine and (joined := claim.refine(other)):
                self.found[at] = joined
                return
        if claim.doubtful:
            self.doubts.append(claim)
        elif self._is_significant(claim):
            self.found.append(claim)
            function = claim.place and claim.place.function
            self.doubts = [d for d in self.doubts if not d.place or d.place.function != function]

    def _weigh(self, claim: Claim) -> Claim | None:
        """Give a claim on slices its gain, and the sentence on their time."""
        account, slices = self.account, claim.slices
        time, gain = total(slices), self._gain(claim)
        if not time or (
            gain / time * account.share(slices) < account.significant and not claim.urgent
        ):
            return None
        if account.sample_count and len(slices) < MIN_SAMPLES and not claim.exact:
            return None
        rank, pace, steps = account.rank, account.pace, account.long_steps_holding(slices)
        if not steps or rank.by_clock or claim.period == 1:
            fact = f"{claim.what} {share_text(account, time)}."
            if not steps and pace.long.any() and account.step > DISTORTED * pace.usual:
                fact += f" A usual step takes {time_text(pace.usual)}."
            return replace(claim, saves=gain * self.scale, evidence=(fact, *claim.evidence))
        each = time * len(rank.lengths) / len(steps)
        recurrence = pace.recurrence(each)
        if each < TIME_SLICE_NS and recurrence.times < MIN_STEPS:
            return None
        if recurrence.times < 2:
            self._step = max(self._step - time, 1)
            number = rank.numbers[main_step(slices)]
            fact = (
                f"{claim.what} {time_text(each)} in step {number}, against a "
                f"usual step of {time_text(pace.usual)}. No other step is as long."
            )
            place = claim.place or account.where(slices)
            return replace(claim, saves=each, evidence=(fact,), doubtful=True, place=place)
        period = recurrence.period if len(steps) < 2 * MIN_STEPS else len(rank.lengths) / len(steps)
        spread = min(each / period, time)
        self._step = max(self._step - time + spread, 1)
        rhythm = f"every {period:.0f} steps" if recurrence.regular else f"one step in {period:.0f}"
        fact = (
            f"{claim.what} {time_text(each)} at a time, about {rhythm}. That is "
            f"{share_text(account, time)} in this capture."
        )
        saves = gain * self.scale * spread / time
        if _is_asked_about(account, each):
            claim = replace(claim, urgent=True)
        return replace(claim, saves=saves, period=period, evidence=(fact, *claim.evidence))

    def _gain(self, claim: Claim) -> float:
        """Host time that the queue hides is gone first, and the host is the limit in the end."""
        if claim.saves is not None:
            return claim.saves
        host = [each for each in claim.slices if each.on_host]
        removed = claim.removes * sum(each.ns for each in host)
        gain = min(total(host), removed)
        if on_device := claim.removes * (total(claim.slices) - total(host)):
            left = _host_work(self.account.slices) - claim.removes * _host_work(host)
            gain += max(min(on_device, self.account.step - gain - left), 0)
        return gain

    def _is_significant(self, claim: Claim) -> bool:
        step = claim.step or self._step * self.scale
        return claim.urgent or (claim.saves or 0) >= self.account.significant * step


def _is_asked_about(account: Account, stall: float) -> bool:
    """Past steps are taken for their stall, as an incident's are, however rarely it comes."""
    rank = account.rank
    is_slow = stall >= max(STALL_NS, 2 * account.pace.usual) and not rank.unseen_device
    return is_slow and rank.rank.options is not None and is_past(rank.rank.options)


def _claims(rule: Rule, account: Account) -> list[Claim]:
    return list(rule.check(account))


def _host_work(slices: Sequence[Slice]) -> float:
    """The profiler may double the cost of a call, which cannot be measured behind a busy device."""
    working = (each for each in slices if each.on_host and each.state in ON_CORE)
    return sum(each.ns / 2 if each.state is State.CALLS else each.ns for each in working)


def _distortion(account: Account) -> float:
    rank, pace = account.rank, account.pace
    slowdown = rank.slowdown or 1
    if slowdown < DISTORTED or pace.growth() or len(rank.lengths) < MIN_STEPS:
        return 1.0
    return min(account.step / slowdown / account.job_step, 1)
