"""The job waits for a DataLoader."""

from __future__ import annotations

import re

from profd.trace._analysis import call_sites, places
from profd.trace._analysis.account import Slice, State, total
from profd.trace._analysis.operators import named
from profd.trace._analysis.places import Places
from profd.trace._findings import known_costs
from profd.trace._findings.evidence import Evidence, function_in, heaviest_line, name_in
from profd.trace._findings.wording import short_name
from profd.trace._model import Frame, Sample

_LOADER = re.compile(r"torch/utils/data/dataloader\.py$")
_TRANSFER = re.compile(r"multiprocessing/reductions?\.py$")
_STARTING = ("__init__", "_get_iterator", "_shutdown_workers", "_reset")
_MIN_SHARE = 0.2


def loader(seen: Evidence) -> None:
    waits = seen.select(State.INPUT)
    waits += seen.select(test=lambda s: s.state is not State.INPUT and _starts_or_stops(s))
    if seen.share(waits) < _MIN_SHARE:
        return
    has_workers = any(each.num_workers for each in seen.facts.loaders)
    has_workers |= len(named(seen.rank, r"enumerate\(DataLoader\)#_Multi")) > 0
    # A sampler runs on the training thread, whatever the number of workers.
    local = [
        each
        for each in waits
        if call_sites.is_fetching(sample := Sample(0, 0, each.stack))
        or _own_line(call_sites.below_loader(sample))
    ]
    if not has_workers or 2 * total(local) > total(waits):
        _in_process(seen, waits, has_workers)
    elif not (_restarts(seen, waits) or _transfer(seen, waits)):
        _in_workers(seen, waits)


def _starts_or_stops(each: Slice) -> bool:
    return any(
        frame.function.endswith(_STARTING) and _LOADER.search(frame.file) for frame in each.stack
    )


def _in_process(seen: Evidence, waits: list[Slice], has_workers: bool) -> None:
    below = [(call_sites.below_loader(Sample(0, 0, s.stack)), s.weight) for s in waits]
    own = [(line, weight) for sample, weight in below if (line := _own_line(sample))]
    sleeping = total(each for each in waits if each.thread_state in ("sleep", "io", "lock"))
    where, evidence = seen.where(waits), []
    advice = "Give the DataLoader num_workers > 0, so that loading overlaps the step"
    if has_workers:
        advice = "Move this work into the dataset, which is all that the workers run"
    if 2 * sum(weight for _, weight in own) >= total(waits):
        where = heaviest_line(own)
        inside = sum(
            weight for line, weight in own if function_in(line.function) == function_in(where)
        )
        evidence.append(f"{inside / total(waits):.0%} of that is in {name_in(where)}.")
        advice += f". Or make {name_in(where)} cheaper: vectorise it, or cache its results."
        calls = [(seen.places.below(each.stack), each.weight) for each in waits]
        evidence += known_costs.library_call(calls)
        advice = known_costs.advice_before(advice, calls, name_in(where))
    else:
        evidence.append("Most of that is the loader's own work of fetching samples one by one.")
        advice = f"Index whole batches from the tensors, with no collate for each. {advice}."
    if 2 * sleeping > total(waits):
        evidence.append("It mostly sleeps or waits for I/O, so more workers than cores would help.")
    stages = named(seen.rank, "(samples?|collate|DataPipe)#")
    stage, _ = seen.rank.longest(stages, stages.self_time)
    seen.report(
        waits,
        0.9,
        cause="slow-collate" if stage.startswith("collate") else "slow-sample",
        kind="input-bound",
        what="Getting batches takes",
        headline="The training thread loads its own data, and that is slow.",
        advice=advice,
        where=where or stage or None,
        evidence=[*evidence, *[f"The slowest stage is {short_name(stage)}."] * bool(stage)],
        min_samples=1,
    )


def _own_line(sample: Sample) -> Frame | None:
    """A line of the job's, or of a library's dataset, but not one of torch's loader."""
    named_ = (
        f for f in sample.stack if places.is_own(f) or places.package_of(f) not in ("", "torch")
    )
    return Places().line(sample.stack) if any(named_) else None


def _restarts(seen: Evidence, waits: list[Slice]) -> bool:
    starting = [each for each in waits if _starts_or_stops(each)]
    if 4 * total(starting) < total(waits) or all(e.persistent_workers for e in seen.facts.loaders):
        return False
    return seen.report(
        waits,
        0.85,
        cause="workers-restart",
        kind="input-bound",
        what="Starting and stopping workers, and waiting for their first batches, take",
        headline="The DataLoader starts its workers anew for every epoch.",
        advice="Give the DataLoader persistent_workers=True, and make it only once.",
        where=seen.where(starting),
    )


def _transfer(seen: Evidence, waits: list[Slice]) -> bool:
    rebuilding = [each for each in waits if places.has_file(each.stack, _TRANSFER)]
    if 2 * total(rebuilding) < total(waits):
        return False
    count = len(named(seen.rank, "aten::set_$")) / len(seen.rank.lengths)
    return seen.report(
        waits,
        0.9,
        cause="batch-transfer",
        kind="input-bound",
        what="Getting batches takes",
        headline="Unpickling the workers' batches is slow: each tensor is handed over by itself.",
        advice="Stack the samples into a few large tensors in the collate function.",
        where=seen.where(rebuilding),
        evidence=[f"A step receives about {count:,.0f} tensors."],
    )


def _in_workers(seen: Evidence, waits: list[Slice]) -> None:
    rank, usage = seen.rank, seen.facts.usage
    pairs = zip(rank.all_samples, rank.sample_states, strict=True)
    samples = [(s, state) for s, state in pairs if rank.in_other_process[s.track] and s.stack]
    working = [(s, state) for s, state in samples if not places.is_waiting(s.stack)]
    lines = [(line, 1.0) for s, _ in working if (line := _own_line(_below_worker(s)))]
    where = heaviest_line(lines) if 3 * len(lines) >= len(working) else None
    count = max((each.num_workers for each in seen.facts.loaders), default=0)
    has = f"has num_workers={count}" if count else "has workers"
    evidence = [f"The DataLoader {has}, and the job may use {usage.cores} cores."]
    if where:
        inside = sum(function_in(line.function) == function_in(where) for line, _ in lines)
        evidence.append(
            f"{inside} of {len(working)} samples of busy workers are in {name_in(where)}."
        )
    elif not samples:
        evidence.append(
            "Its workers have no agent, so their code is unknown. With --attach, add --workers."
        )
    blocked = 2 * sum(state in ("sleep", "io", "lock") for _, state in working) > len(working)
    cheaper = f"make {name_in(where) if where else 'loading'} cheaper, or cache its results"
    needed = max(count, 1) * seen.step / max(seen.step - total(waits), seen.step / 16)
    if blocked or usage.rate(usage.idle_s) >= 1.5:
        cause, headline = "too-few-workers", "The DataLoader has too few workers to keep up."
        advice = f"Raise num_workers to about {needed + 0.5:.0f}. Or {cheaper}."
        evidence.append(
            "The workers mostly sleep or wait for I/O."
            if blocked
            else "Some of the cores are idle."
        )
    else:
        cause, headline = "slow-sample", "The DataLoader's workers cannot keep up."
        advice = f"{cheaper[0].upper()}{cheaper[1:]}. A higher num_workers needs more cores."
    if where:
        calls = [(Places().below(_below_worker(sample).stack), 1.0) for sample, _ in working]
        evidence += known_costs.library_call(calls)
        advice = known_costs.advice_before(advice, calls, name_in(where))
    if starts := [each for each in seen.facts.loaders if not each.persistent_workers]:
        restarted = len({sample.track for sample, _ in samples}) > sum(
            e.num_workers for e in starts
        )
        advice += " Set persistent_workers=True too." * restarted
    seen.report(
        waits,
        0.9,
        cause=cause,
        kind="input-bound",
        what="Waiting for batches takes",
        headline=headline,
        advice=advice,
        where=where,
        evidence=evidence,
        min_samples=1,
    )


def _below_worker(sample: Sample) -> Sample:
    """A forked worker still has the frames of the code that started it."""
    loops = [at for at, frame in enumerate(sample.stack) if frame.function == "_worker_loop"]
    return sample._replace(stack=sample.stack[max(loops, default=0) :])
