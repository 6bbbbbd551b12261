"""Verdicts with no finding: the trace cannot be judged, or nothing holds the job up."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from profd._diagnosis.frames import line_label
from profd._diagnosis.places import above_modules, function_of
from profd.model.summary import Line, Verdict
from profd.trace._analysis.account import Account, is_the_jobs
from profd.trace._analysis.device import kernels
from profd.trace._analysis.device.unknown import describe, unknown_spans
from profd.trace._analysis.lines import state_name
from profd.trace._analysis.operators import is_compiled
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.rates.shapes import has_shapes, mostly_low_precision
from profd.trace._analysis.slices import OPERATORS, Slice, State, total, totals
from profd.trace._analysis.thresholds import (
    DOMINANT,
    FEW_SAMPLES,
    MIN_STEPS,
    MOST,
    SIGNIFICANT_WITH_DEVICE,
    TIME_SLICE_NS,
)
from profd.trace._findings.engine import Judgement
from profd.trace._findings.kernel_work import in_family, largest, uses_graphs
from profd.trace._findings.rule import Need
from profd.trace._findings.wording import (
    count_text,
    fewer_calls,
    how_to_record,
    listed,
    sentence,
    share_text,
    time_text,
)
from profd.trace._model import Kind, printable
from profd.trace._queries import distributed_info

_UNKNOWN_SHARE = 0.02
_SPOILING_SHARE = 0.3
_BUSY_SHARE = 0.7
_DECODE = re.compile(r"step\[DECODE bs=(\d{1,9})|execute_\w*context_0\(.*_generation_(\d{1,9})")
_SMALL_BATCH = 64


def unfit(every_rank: Sequence[RankTime], ranks: Sequence[RankTime]) -> Verdict | None:
    """The verdict if no account can be made. `ranks` are those with any work."""
    if every_rank and not any(rank.device for rank in every_rank):
        trace = every_rank[0].trace
        rows = unknown_spans(
            trace
        )  # they may be a device's, and then the host's time would mislead
        if trace.events.duration[rows].sum() >= _UNKNOWN_SHARE * every_rank[0].total:
            return Verdict(
                headline="The trace shows a device that profd does not know, so it cannot be "
                "judged.",
                evidence=(printable(f"It has {describe(trace, rows)}."),),
                advice="Look at its timeline, with `profctl open`, or use that device's own "
                "profiler.",
            )
    sampled = [rank for rank in every_rank if rank.only_sampled]
    if sampled and all(len(rank.samples) < FEW_SAMPLES for rank in sampled):
        return Verdict(
            headline="There are too few samples to judge by.",
            advice="Sample for longer, as with --duration 10s.",
        )
    if not ranks:
        return Verdict(
            headline="The trace holds no operator, scope or kernel.",
            advice="Record it again, while the job is taking steps.",
        )
    return None


def spoiled(account: Account) -> Verdict | None:
    """The verdict if too much of the trace is start-up, or waits for something that it lacks."""
    rank = account.rank
    for state, explain in ((State.START_UP, _start_up), (State.UNSEEN, _unseen_work)):
        slices = account.select(state)
        by_step = totals((each.step, each.exposed_ns * len(rank.lengths)) for each in slices)
        marred = sum(t >= SIGNIFICANT_WITH_DEVICE * rank.lengths[at] for at, t in by_step.items())
        is_large = total(slices) >= _SPOILING_SHARE * account.step
        if is_large and len(rank.lengths) - marred < MIN_STEPS and rank.device and not rank.thinned:
            return explain(account, slices)
    return None


def without_findings(judged: Judgement, table: Sequence[Line]) -> Verdict:
    account, rank = judged.account, judged.account.rank
    if account.share(idle := account.select(State.IDLE)) >= MOST:
        return Verdict(
            headline="The job mostly waits to be given work.",
            evidence=(f"Its threads are idle for {share_text(account, total(idle))}.",),
            advice="Capture it under load, or catch a slow moment with `profctl watch`.",
        )
    if rank.by_events and total(busy := account.select(State.BUSY)) >= _BUSY_SHARE * account.step:
        is_alone = distributed_info(rank.rank.metadata).get("world_size", 1) == 1
        return Verdict(
            kind="compute-bound" if is_alone else "unclear",
            headline="The device is the limit, and hides the host's work.",
            evidence=(
                f"It is busy for {share_text(account, total(busy))}"
                + ("." if is_alone else ", which includes any wait for another rank."),
            ),
        )
    if rank.is_blind:
        return Verdict(
            headline="The host's time alone cannot say what limits this job.",
            evidence=("No stall on the host stands out.",),
        )
    verdict = _on_device(account) if rank.knows_idle else _on_host(judged)
    evidence = list(verdict.evidence)
    if table and table[0].where:
        time = share_text(account, table[0].step_ms * 1e6)
        evidence.append(f"The heaviest line is {table[0].where}, with {time}.")
    if batch := ", ".join(map(str, account.facts.batch)):
        evidence.append(f"A batch is {batch}.")
    if rank.device and any(t.dtype == "int64" and len(t.shape) == 2 for t in account.facts.batch):
        evidence.append("Its tokens are on the device, so profd cannot tell how many are padding.")
    if judged.unchecked:
        lacks = listed([need.value for need in judged.lacks], "and")
        evidence.append(
            f"For want of {lacks}, these were not checked: {', '.join(judged.unchecked)}."
        )
    return replace(verdict, evidence=tuple(map(printable, evidence)))


def _on_host(judged: Judgement) -> Verdict:
    account, rank = judged.account, judged.account.rank
    if Need.OPERATORS in judged.lacks:
        return Verdict(
            headline="Without its operators, most of the step is unexplained.",
            advice=sentence(how_to_record(rank, "operators")),
        )
    large, small = account.select(State.ARITHMETIC, State.MEMORY), account.select(State.CALLS)
    evidence = (f"Large operators take {share_text(account, total(large))}.",)
    if not account.has_stacks and account.share(account.select(State.PYTHON)) >= DOMINANT:
        return Verdict(
            headline="Much of the time passes outside operators, and the trace does not say why.",
            advice=f"{how_to_record(rank, 'stacks')} to settle it.",
        )
    if 0 < len(account.pace.lengths) < MIN_STEPS and rank.rank.options and not rank.by_clock:
        return Verdict(
            headline="No cause was found, but there are too few steps to rule one out.",
            advice=f"{how_to_record(rank, 'steps')} to settle it.",
        )
    operators = account.select(*OPERATORS)
    share = total(operators) / account.job_step
    if rank.lengths.max() < account.pace.usual + TIME_SLICE_NS:  # the long steps lost their core
        share = account.share(operators)
    if share < MOST:
        advice = "The table of lines shows where the step goes."
        if not account.has_stacks:
            advice = f"{how_to_record(rank, 'stacks')}, over at least ten steps."
        return Verdict(headline="No single cause stands out.", evidence=evidence, advice=advice)
    if total(small) > total(large):
        return Verdict(
            kind="overhead-bound",
            where=_dominant(account, small),
            headline="The operators are so small that calls cost more than arithmetic.",
            evidence=(f"{count_text(account, len(account.operators), 'operators')}.", *evidence),
            advice=fewer_calls(rank),
        )
    by_operator = totals((each.operator, each.exposed_ns) for each in large if each.operator)
    operator, time = next(iter(by_operator.items()), ("unknown", 0))
    headline = "Nothing holds the job up: its time goes to arithmetic."
    is_placed = total(s for s in large if _calls_whole_model(account, s)) < MOST * total(large)
    return Verdict(
        kind="compute-bound",
        where=_dominant(account, large) if time >= MOST * account.step and is_placed else None,
        headline="The job's time goes to arithmetic." if judged.unchecked else headline,
        evidence=(*evidence, f"The largest is {operator}, at {time_text(time)}."),
        advice=_faster(account, low_precision=False),
    )


def _calls_whole_model(account: Account, each: Slice) -> bool:
    """Whether its line only starts the model's passes, and so says nothing of where time goes."""
    line = account.places.line
    return each.in_graph and line(each.stack) == line(above_modules(each.stack))


def _dominant(account: Account, slices: Sequence[Slice]) -> str | None:
    """The line of the function that holds most of this time, if one does."""
    if (where := account.where(slices)) is None or not where.file:
        return None
    chains = ((account.places.chain(each.stack), each.exposed_ns) for each in slices if each.stack)
    inside = sum(time for chain, time in chains if function_of(chain[-1]) == function_of(where))
    return line_label(where) if inside >= MOST * total(slices) else None


def _on_device(account: Account) -> Verdict:
    rank = account.rank
    work = account.select(State.ARITHMETIC, State.MEMORY, test=lambda each: not each.on_host)
    step = total(filter(is_the_jobs, account.slices)) if not rank.thinned else account.step
    if work and total(work) >= _BUSY_SHARE * step:
        evidence = (f"Kernels run for {share_text(account, total(work))}.", largest(account, work))
        streaming = total(in_family(account, kernels.MATRIX_VECTOR, work)) > MOST * total(work)
        if streaming or _decodes(rank):
            return Verdict(
                kind="compute-bound",
                headline="The device is kept busy, in products for so few rows that reading the "
                "weights bounds them.",
                evidence=evidence,
                advice="Serve more sequences in each batch, or decode speculatively, so that each "
                "weight that is read does more work.",
            )
        products = in_family(account, kernels.PRODUCT, work) or work
        low = total(in_family(account, kernels.LOW_PRECISION, products)) > MOST * total(products)
        return Verdict(
            kind="compute-bound",
            headline="The device is kept busy.",
            evidence=evidence,
            advice=_faster(account, low),
        )
    idle = [each for each in account.slices if each.on_host and each.state is not State.BUSY]
    states = totals((state_name(account, each), each.exposed_ns) for each in idle)
    fact = f"The device is idle for {share_text(account, total(idle))}."
    if not len(account.operators):
        return Verdict(
            headline="The device is underused, and the trace does not show what the host does.",
            evidence=(fact,),
            advice=sentence(how_to_record(rank, "operators")),
        )
    advice = "The table of lines shows where the step goes."
    if rank.thinned:
        advice = "Record fewer steps, and give the file as the profiler wrote it."
    elif not account.has_stacks:
        advice = f"{how_to_record(rank, 'stacks')}, over at least ten steps."
    most = [f"It is {name} for {share_text(account, time)}." for name, time in states.items()]
    return Verdict(
        headline="No single cause stands out.", evidence=(fact, *most[:1]), advice=advice
    )


def _faster(account: Account, low_precision: bool) -> str:
    """Only what the trace does not show to be done already."""
    rank, ways = account.rank, ["do less work"]
    if rank.is_etdump:
        return (
            "To go faster, quantize the model, or lower more of it to a delegate that suits the "
            "hardware."
        )
    if not (is_compiled(rank) or uses_graphs(account)):
        ways.append("use torch.compile")
    if not (low_precision or account.facts.low_precision or mostly_low_precision(rank)):
        ways.append("use torch.autocast if it computes in float32")
    advice = f"To go faster, {listed([*ways, 'use faster hardware'], 'or')}."
    return (
        advice if has_shapes(rank) else f"{advice} {how_to_record(rank, 'flops')} to see the rates."
    )


def _start_up(account: Account, slices: Sequence[Slice]) -> Verdict:
    rank = account.rank
    calls = account.runtime.start_up if account.runtime else account.operators
    longest = int(calls.duration.argmax())
    return Verdict(
        headline="This is start-up, and says little about the job's later steps.",
        evidence=(
            "The device idles in one-off calls of its runtime, which make its context and load "
            f"kernels, for {share_text(account, total(slices))}.",
            f"The longest is one call of {rank.callees[calls.callee[longest]].name}, at "
            f"{time_text(calls.duration[longest])}.",
        ),
        advice="Warm up first: let the job take a few steps, and then record several.",
    )


def _unseen_work(account: Account, slices: Sequence[Slice]) -> Verdict:
    rank, how = account.rank, "kernels are queued"
    if runtime := account.runtime:
        waits = runtime.syncs
        times = runtime.unseen.within(waits.start, waits.start + waits.duration)
        call, waited = rank.longest(waits, times)
        if waited > MOST * runtime.unseen.total:
            how = f"the host waits for it in {call}"
    work = account.select(State.ARITHMETIC, State.MEMORY, test=lambda each: not each.on_host)
    return Verdict(
        headline="The device is held up by something that the trace does not show.",
        evidence=(
            f"It runs nothing recorded, though {how}, for {share_text(account, total(slices))}.",
            f"Kernels run for {share_text(account, total(work))}.",
        ),
        advice="That is work queued before the recording began, another process on the device, or "
        f"the profiler itself. {how_to_record(rank, 'steps')} to tell which.",
    )


def _decodes(rank: RankTime) -> bool:
    """Whether the steps' names say that a server decodes small batches in most of them."""
    trace = rank.trace
    names = [trace.names[at] for at in trace.events.name[trace.rows(Kind.STEP)].tolist()]
    sizes = [int(found[1] or found[2]) for name in names if (found := _DECODE.match(name))]
    return bool(np.count_nonzero(np.array(sizes) <= _SMALL_BATCH) > MOST * len(names))
