"""The ranks wait for one that is late, or take turns at being it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from profd.model.summary import PHASE_TITLES
from profd.trace._analysis.account import Account
from profd.trace._analysis.operators import named
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.slices import ON_CORE, Slice, State, total, totals
from profd.trace._analysis.thresholds import DOMINANT, MIN_STEPS, MOST, SIGNIFICANT
from profd.trace._analysis.waits import wait_times, waiting_ranks
from profd.trace._findings.rule import Claim, Need, Tier, rule
from profd.trace._findings.wording import sentence, time_text

_MIN_WAIT_SHARE = 0.2
_MOSTLY_LAST = 0.75
_MORE_WORK = 1.25
_BALANCE = "Balance the work: give the ranks batches of like size and sequence length."
_SLOWER_DEVICE = "look at its device's clocks and temperature, and for other processes on it"


@rule("balance between ranks", Tier.JOB, Need.RANKS)
def stragglers(account: Account) -> Iterator[Claim]:
    ranks = waiting_ranks([account.rank, *account.peers])
    if not ranks or ranks[0] is not account.rank or account.rank.by_events:
        return
    waits, common = wait_times(ranks)
    excess = waits - waits.min(axis=0)
    # A rank that is recorded while the others are not is late because of the profiler.
    allowance = 0 if common else account.rank.profiler_cost / len(account.rank.lengths)
    if (
        float(excess.sum(axis=0).mean()) / (len(ranks) - 1) - allowance
        < _MIN_WAIT_SHARE * account.step
    ):
        return
    by_step = np.median(excess[1:], axis=0)
    lost = min(float(by_step.mean()), account.step)
    if lost >= _MOSTLY_LAST * (lost + float(excess[0].mean())):
        fact = (
            f"The others wait {time_text(float(np.median(waits[1:].mean(axis=1))))} of a "
            f"{time_text(account.step)} step in collectives, and {account.rank.label} only "
            f"{time_text(float(waits[0].mean()))}."
        )
        once = len(by_step) >= MIN_STEPS and (by_step >= _MIN_WAIT_SHARE * account.step).sum() < 2
        yield _straggler(account, ranks[1:], lost, fact, bool(once))
    elif common:
        yield _taking_turns(account, common, excess)


@rule("balance between ranks", Tier.JOB, Need.RANKS, Need.IDLE_TIME)
def late_device(account: Account) -> Iterator[Claim]:
    """By events, a device that waits for another looks busy. Before its first wait, it cannot."""
    ranks = [account.rank, *account.peers]
    if not all(rank.by_events for rank in ranks) or len(named(account.rank, "nccl:(send|recv)")):
        return
    # The judged rank is the idlest, and the others wait for its host.
    idle = [rank.starved.total / rank.total for rank in ranks]
    if (excess := idle[0] - float(np.median(idle[1:]))) >= account.significant:
        fact = f"Its device is {idle[0]:.0%} idle, and theirs are {idle[0] - excess:.0%} idle."
        lead = _waited_for(account.rank, excess * account.step, fact)
        advice = "The table of lines shows what its host does meanwhile."
        yield replace(lead, advice=advice, refine=lambda found: _as_straggler(found, lead))
    elif all(len(rank.facts.own_work_ns) >= MIN_STEPS for rank in ranks):
        *others, late = sorted(ranks, key=lambda rank: np.median(rank.facts.own_work_ns))
        own, theirs = (
            np.array(late.facts.own_work_ns),
            [np.median(r.facts.own_work_ns) for r in others],
        )
        # Ranks with batches of varying size take turns at being the slowest.
        if np.quantile(own, 1 - _MOSTLY_LAST) >= _MORE_WORK * (usual := float(np.median(theirs))):
            fact = (
                f"Until it first reduces gradients, its device works for "
                f"{time_text(float(np.median(own)))}, and theirs for {time_text(usual)}."
            )
            lost = total(account.select(State.BUSY)) * (1 - usual / float(np.median(own)))
            yield _slower_device(_waited_for(late, lost, fact), late, others[0])


def _waited_for(late: RankTime, lost: float, fact: str) -> Claim:
    return Claim(
        cause="straggler",
        kind="straggler",
        headline=f"The other ranks wait for {late.label}.",
        advice="",
        saves=lost,
        rank=late.rank.number,
        evidence=[fact],
        urgent=True,
    )


def _as_straggler(found: Claim, lead: Claim) -> Claim:
    saves = min(found.saves or 0, lead.saves or 0)
    return replace(found.after(lead), kind=lead.kind, rank=lead.rank, saves=saves, urgent=True)


def _slower_device(lead: Claim, late: RankTime, other: RankTime) -> Claim:
    inputs = [", ".join(map(str, rank.facts.batch)) for rank in (late, other)]
    if all(inputs) and inputs[0] != inputs[1]:
        return replace(
            lead,
            cause="uneven-work",
            headline=f"{lead.headline} It has more work.",
            advice=_BALANCE,
            saves=(lead.saves or 0) / 2,
            evidence=[*lead.evidence, f"Its batch is {inputs[0]}, against {inputs[1]}."],
        )
    doubt = "" if all(inputs) else ", or has more work"
    return replace(
        lead,
        cause="slow-rank" if all(inputs) else lead.cause,
        headline=f"{lead.headline} Its device is slower{doubt}.",
        advice=sentence(_SLOWER_DEVICE),
        on_machine=True,
        refine=lambda found: _as_straggler(found, lead) if found.rank == lead.rank else None,
    )


def _straggler(
    account: Account, others: list[RankTime], lost: float, fact: str, once: bool
) -> Claim:
    late, other = account.rank, Account(others[len(others) // 2])
    extra = _extra(account, account.slices, other, other.slices)
    # The others' devices wait in collectives, which hides how long they would idle otherwise.
    lead = replace(_waited_for(late, lost, fact), slices=extra, is_limit=bool(late.device))

    def refine(found: Claim) -> Claim | None:
        """A late rank with a cause of its own gets that cause."""
        own = total({*found.slices} & {*extra}) >= DOMINANT * total(found.slices) > 0
        if found.on_machine:
            own = _unscheduled(account, other) >= MOST * lost
        if not own or found.kind == "communication-bound" or 3 * (found.saves or 0) < lost:
            return None
        return _as_straggler(found, lead)

    alone = _unexplained(account, other, lead, len(others))
    if once or (alone.on_machine and _keeps_up_in_best_step(late, others)):
        why = "but only in one step" if once else "but it keeps up in its best steps"
        headline = f"The ranks wait for {late.label}, {why}."
        alone = replace(
            alone,
            kind="unclear",
            headline=headline,
            doubtful=True,
            rank=lead.rank if once else None,
        )
    return replace(alone, refine=refine)


def _unexplained(account: Account, other: Account, lead: Claim, waiting: int) -> Claim:
    late, lost = account.rank, lead.saves or 0
    work = _work(account) / max(_work(other), 1)
    inputs = [", ".join(map(str, each.facts.batch)) for each in (account, other)]
    counts = [each.per_step(len(each.operators)) for each in (account, other)]
    evidence = [*lead.evidence, *_longer(late, other.rank)]
    if round(counts[0]) != round(counts[1]):
        evidence.append(f"It runs {counts[0]:,.0f} operators a step, against {counts[1]:,.0f}.")
    if inputs[0] != inputs[1]:
        evidence.append(f"Its batch is {inputs[0]}, against {inputs[1]}.")
    alike = abs(counts[0] - counts[1]) <= 0.1 * max(counts)
    slower = (
        _SLOWER_DEVICE
        if late.device
        else "check its machine for other processes, throttling and CPU affinity"
    )
    if len(named(late, r"c10d::(send|recv)")) and work >= _MORE_WORK:
        cause, why = "unbalanced-pipeline", " Its pipeline stage has the most work."
        advice = f"Balance the stages: move layers from {late.label} to the others."
    elif work >= _MORE_WORK and (inputs[0] != inputs[1] or not alike):
        cause, why = "uneven-work", " It has more work."
        advice = _BALANCE
    elif inputs[0]:
        cause, why = "slow-rank", " It does the same work on slower or busier hardware."
        advice = f"{sentence(slower)} Or replace it."
    else:
        cause, why = "straggler", ""
        advice = (
            f"Check that its batches and its part of the model are no larger. If not, {slower}. "
            "`profctl diff` compares two ranks."
        )
    shares_out = cause in ("unbalanced-pipeline", "uneven-work")
    return replace(
        lead,
        cause=cause,
        headline=lead.headline + why,
        advice=advice,
        saves=lost * waiting / (waiting + 1) if shares_out else lost,
        evidence=evidence,
        on_machine=cause == "slow-rank" or (cause == "straggler" and not account.has_stacks),
    )


def _longer(late: RankTime, other: RankTime) -> Iterator[str]:
    """What takes the late rank longer, in a sentence."""
    extra = {
        f"{PHASE_TITLES[name].removeprefix('other ')} takes": float(
            times.mean() - other.phase_times[name].mean()
        )
        for name, times in late.phase_times.items()
        if name not in ("communication_ms", "device_wait_ms")
    }
    if late.device and other.device:
        own, theirs = late.per_step(late.device.compute), other.per_step(other.device.compute)
        extra["kernels take"] = float(own.mean() - theirs.mean())
    what = max(extra, key=extra.__getitem__)
    if extra[what] > 0:
        yield f"Its {what} {time_text(extra[what])} longer than on {other.label}."


def _work(account: Account) -> float:
    """The time for which it computes, without that for which it waits for a core."""
    usage = account.facts.usage
    if usage.running_s > 0 and not account.rank.device:
        return usage.rate(usage.running_s) * account.step
    return total(each for each in account.slices if each.state in ON_CORE)


def _unscheduled(account: Account, other: Account) -> float:
    shares = [each.facts.usage.unscheduled_share for each in (account, other)]
    return _work(account) * (1 / (1 - shares[0]) - 1 / (1 - shares[1]))


def _keeps_up_in_best_step(late: RankTime, others: list[RankTime]) -> bool:
    """A rank with more to do, or with a slower processor, is late even when nothing disturbs it."""
    if late.device or len(late.lengths) < MIN_STEPS:
        return False
    own, *theirs = (r.lengths - r.phase_times["communication_ms"] for r in (late, *others))
    return bool(own.min() <= (1 + _MIN_WAIT_SHARE) * np.median(np.concatenate(theirs)))


def _extra(
    account: Account,
    slices: Sequence[Slice],
    other: Account,
    theirs: Sequence[Slice],
    scale: float = 1,
) -> list[Slice]:
    """Those of `slices` under a function, or in its state, to which `theirs` give much less."""

    def keys(owner: Account, each: Slice) -> set[object]:
        names = [frame.function for frame in owner.places.chain(each.stack)]
        return {*names, (*names[-1:], each.state)}

    working = [each for each in slices if each.state is not State.RANK]
    others = [each for each in theirs if each.state is not State.RANK]
    own = totals((key, each.exposed_ns) for each in working for key in keys(account, each))
    usual = totals((key, scale * each.exposed_ns) for each in others for key in keys(other, each))
    # The frames that all of the step runs under say nothing.
    whole = total(working)
    more = {key for key, time in own.items() if usual.get(key, 0) <= MOST * time}
    more -= {
        key
        for key in more
        if isinstance(key, str) and own[key] >= (1 - SIGNIFICANT) * whole and key in usual
    }
    return [each for each in working if not more.isdisjoint(keys(account, each))]


def _taking_turns(account: Account, common: list[int], excess: np.ndarray) -> Claim:
    numbers = account.rank.numbers
    last = {number for number, wait in zip(common, excess[0], strict=True) if wait == 0}
    late = [each for each in account.slices if numbers[each.step] in last]
    early = [each for each in account.slices if numbers[each.step] not in last]
    extra = _extra(account, late, account, early, len(last) / max(len(numbers) - len(last), 1))
    lost = min(float(excess.max(axis=0).mean()), account.step)
    claim = Claim(
        cause="rotating-straggler",
        kind="communication-bound",
        headline="The ranks take turns at being the straggler that the others wait for.",
        advice="Even out each step: give the ranks batches of like size and length (bucketing), "
        "and have them log, save and collect garbage in the same steps.",
        slices=extra,
        saves=min(float(excess.mean()), lost),
        evidence=[f"In the mean step, the first rank waits {time_text(lost)} for the last."],
    )

    def refine(found: Claim) -> Claim | None:
        if found.on_machine or total({*found.slices} & {*extra}) < DOMINANT * total(extra):
            return None
        saves = min(lost, len(excess) * (found.saves or 0))
        return replace(found.after(claim), cause=claim.cause, kind=claim.kind, saves=saves)

    return replace(claim, refine=refine)
