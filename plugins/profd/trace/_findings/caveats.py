"""What limits an answer: the steps, operators, samples or device that its source lacks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from profd.model._text import plural
from profd.trace._analysis.account import Account
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.slices import State, total
from profd.trace._analysis.thresholds import FEW_SAMPLES, MIN_STEPS, MOST, SIGNIFICANT_WITH_DEVICE
from profd.trace._findings.engine import Judgement
from profd.trace._findings.wording import how_to_record, sentence, share_text, time_text

_RANKS_NAMED = 4


def of(judged: Judgement, ranks: Sequence[RankTime]) -> tuple[list[str], str]:
    """Sentences for the evidence, and one for the advice."""
    account, advice = judged.account, ""
    notes = [f"These figures are of {account.rank.label}."] if len(ranks) > 1 else []
    notes += _of_steps(judged)
    if account.rank.device:
        notes += _of_device(account)
    if lacking := _lacking_operators(ranks):
        notes.append(sentence(lacking))
    if account.rank.by_events:
        notes.append("The device's idle time is estimated from events, which show no kernels.")
        if account.share(account.select(State.BUSY)) >= MOST:
            advice = sentence(how_to_record(account.rank, "device"))
    elif unseen := [rank for rank in ranks if rank.unseen_device]:
        notes.append(sentence(_lacking_device(unseen, len(ranks))))
        if judged.found and not any(rank.device for rank in ranks):
            notes.append("Any part of this wait in which the device was busy costs nothing.")
        requested = any(rank.unseen_device and rank.unseen_device.requested for rank in unseen)
        advice = sentence(how_to_record(unseen[0], "kernels" if requested else "device"))
    return notes, advice


def warnings(ranks: Sequence[RankTime]) -> Iterator[str]:
    if unseen := [rank for rank in ranks if rank.unseen_device]:
        lacking = _lacking_device(unseen, len(ranks))
        yield f"{lacking}, so its operators' times are those of the host alone"
    if lacking := _lacking_operators(ranks):
        if any(rank.has_operators.any() for rank in ranks):
            yield f"{lacking}; the operators' figures are of those"
        else:
            yield f"{lacking}, so the time of forward and backward counts as other"
    if any(rank.device and rank.device.lacks_kernels for rank in ranks):
        yield "many kernels were launched and not recorded, so idle time is not blamed"
    elif any(rank.thinned for rank in ranks):
        yield "many of the recorded events are missing, so gaps between them are not blamed"


def _of_steps(judged: Judgement) -> Iterator[str]:
    account, rank = judged.account, judged.account.rank
    if judged.scale < 1:
        yield (
            f"The recorded steps took {rank.slowdown:.1f} times as long as those before, so the "
            "window is distorted. Its gains are scaled back, and are less sure."
        )
    steps, samples = len(rank.numbers), account.sample_count
    if (0 < steps < MIN_STEPS and not rank.by_clock) or 0 < samples < FEW_SAMPLES:
        counts = [plural(n, noun) for n, noun in ((steps, "step"), (samples, "stack sample")) if n]
        yield (
            f"The evidence is thin: {' and '.join(counts)}. "
            f"{how_to_record(rank, 'longer')} to be sure."
        )
    if account.facts.borrowed.samples:
        yield "Some stack samples are from earlier steps that were as long, so lines are less sure."
    if rank.only_sampled:
        yield "A line's time includes any operator, or wait for a device, that it calls directly."
    elif samples and account.facts.threads and not account.facts.timed_samples:
        yield (
            "Without profd's native library, samples favour lines that release the GIL, so the "
            "time of Python code may be put on a torch call beside it, and a short wait may count "
            "as Python."
        )


def _of_device(account: Account) -> Iterator[str]:
    rank, notable = account.rank, SIGNIFICANT_WITH_DEVICE
    unseen = "(or runs what the file lacks)" if rank.thinned else "behind work that the trace lacks"
    for state, why in (
        (State.START_UP, "in one-off calls, as at start-up,"),
        (State.UNSEEN, unseen),
    ):
        if (time := total(account.select(state))) >= notable * account.step:
            yield f"The device idles {why} for {share_text(account, time)}, which is not blamed."
    on_host = float(np.median(rank.steps.end - rank.steps.start))
    if rank.runs_ahead and on_host < (1 - notable) * np.median(rank.lengths):
        yield (
            "Steps are timed on the device. The host runs ahead, and queues one in "
            f"{time_text(on_host)}."
        )
    elif (lead := rank.paced_steps.start[0] - rank.steps.start[0]) > notable * rank.total:
        yield (
            f"Steps are timed on the device. It spent the first {time_text(lead)} on work that was "
            "queued earlier, and that the trace need not show."
        )
    if (
        len(rank.python_rows)
        and total(account.select(State.CALLS, State.PYTHON)) > notable * account.step
    ):
        yield (
            "Tracing Python calls slows the host, so the real idle time is less. "
            f"{how_to_record(rank, 'lighter')} to measure it."
        )


def _lacking_operators(ranks: Sequence[RankTime]) -> str:
    rank = next((r for r in ranks if r.numbers and not r.has_operators.all()), None)
    if rank is None:
        return ""
    if count := int(rank.has_operators.sum()):
        return f"the flight recorder has the operators of {count} of the {len(rank.lengths)} steps"
    whose = " on one rank or more, so none's are used" if len(ranks) > 1 else ""
    return f"the flight recorder has no step's operators{whose}"


def _lacking_device(unseen: Sequence[RankTime], rank_count: int) -> str:
    where = ""
    if len(unseen) < rank_count:
        where = " for " + ", ".join(rank.label for rank in unseen[:_RANKS_NAMED])
        if len(unseen) > _RANKS_NAMED:
            where += f" and {len(unseen) - _RANKS_NAMED} more"
    return f"the job uses a device that the trace does not show{where}"
