"""The job waits for a DataLoader."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

from profd._diagnosis import libraries, places
from profd._diagnosis.libraries import shows
from profd._diagnosis.places import Places, function_of, heaviest_line
from profd.trace._analysis.account import Account
from profd.trace._analysis.operators import named
from profd.trace._analysis.roles import Role
from profd.trace._analysis.serving import Stated
from profd.trace._analysis.slices import Slice, Stack, State, total
from profd.trace._analysis.thresholds import MIN_SAMPLES, MOST
from profd.trace._findings import known_costs
from profd.trace._findings.rule import Claim, Tier, rule
from profd.trace._findings.wording import how_to_record, name_of, sentence, short_name, time_text
from profd.trace._model import Frame

_TRANSFER = re.compile(r"multiprocessing/reductions?\.py$")
_STARTING = ("__init__", "_get_iterator", "_shutdown_workers", "_reset")
_BLOCKED = ("sleep", "io", "lock")
_SETTINGS = ("num_workers", "dataloader_num_workers", "DataLoader")
_HAND_OVER_NS = 1_500_000
"""About what it costs the training process to take a batch from a worker."""
_MOST_DELAY = 3

_input = partial(Claim, kind="input-bound", what="Getting batches takes", exact=True)


@rule("input", Tier.MECHANISM)
def loader(account: Account) -> Iterator[Claim]:
    rank = account.rank
    waits = account.select(test=lambda each: each.state is State.INPUT or _starts_or_stops(each))
    if account.share(waits) < account.significant * 4 / 3:
        return
    pairs = zip(rank.all_samples, rank.sample_states, strict=True)
    in_workers = [(s, state) for s, state in pairs if rank.in_other_process[s.track] and s.stack]
    has_workers = any(each.num_workers for each in account.facts.loaders)
    has_workers |= len(named(rank, r"enumerate\(DataLoader\)#_Multi")) + len(rank.workers) > 0
    has_workers |= any(shows(s.stack, libraries.FETCH) for s, _ in in_workers)
    # A sampler runs on the training thread, whatever the number of workers.
    local = [s for s in waits if shows(s.stack, libraries.FETCH) or _loading_line(s.stack)]
    if not has_workers or total(local) > MOST * total(waits):
        yield _with_collections(account, _in_process(account, waits, has_workers))
    else:
        yield (
            _restarts(account, waits, in_workers)
            or _transfer(account, waits)
            or _in_workers(account, waits, in_workers)
        )


def _with_collections(account: Account, claim: Claim) -> Claim:
    """The objects that loading makes set off collections, which go with them."""
    pauses = account.select(State.GC, test=lambda each: shows(each.stack, libraries.LOADER))
    if account.share(pauses) < account.significant:
        return claim
    fact = f"Garbage collections that loading sets off are {time_text(total(pauses))} of that."
    return replace(
        claim,
        slices=[*claim.slices, *pauses],
        evidence=[*claim.evidence, fact],
        advice=f"{claim.advice} Calling gc.freeze() after start-up shortens the collections.",
    )


def _starts_or_stops(each: Slice) -> bool:
    return shows((f for f in each.stack if f.function.endswith(_STARTING)), libraries.LOADER)


def _loading_line(stack: Stack) -> Frame | None:
    """A line of the job's, or of a library's dataset, but not one of torch's loader."""
    stack = stack[len(libraries.above(stack, libraries.DATA)) :] or stack
    known = (f for f in stack if places.is_own(f) or places.in_package(f))
    return Places().line(stack) if any(frame.file for frame in known) else None


def _collates(stack: Stack) -> bool:
    """The fetcher of a map-style dataset calls only that dataset, and the collate function."""
    called = (b.function for a, b in pairwise(stack) if a.function == "_MapDatasetFetcher.fetch")
    return any("__getitem" not in name and "<listcomp>" not in name for name in called)


def _spare_cores(account: Account) -> float:
    """Beside that of the training thread. It is taken to be one if the cores are unknown."""
    usage, ranks = account.facts.usage, max(account.facts.local_ranks, 1)
    return min(usage.cores, usage.quota or usage.cores) / ranks - 1 if usage.cores else 1


def _in_process(account: Account, waits: list[Slice], has_workers: bool) -> Claim:
    rank, evidence, ways = account.rank, [], []
    own = [(line, each.exposed_ns) for each in waits if (line := _loading_line(each.stack))]
    place = heaviest_line(own) if sum(time for _, time in own) >= MOST * total(waits) else None
    stages = named(rank, "(samples?|collate|DataPipe)#")
    stage, _ = rank.longest(stages, stages.self_time)
    collating = total(each for each in waits if _collates(each.stack)) > MOST * total(waits)
    cause = "slow-collate" if collating or stage.startswith("collate") else "slow-sample"
    blocked = total(s for s in waits if s.thread_state in _BLOCKED) > MOST * total(waits)
    batches = len(named(rank, r"enumerate\(DataLoader\)")) or len(rank.lengths)
    each_batch = sum(each.ns for each in waits) * len(rank.lengths) / batches
    if has_workers:
        ways.append("Move this work into the dataset, which is all that the workers run.")
    elif each_batch < _HAND_OVER_NS:
        evidence.append(f"A batch takes only {time_text(each_batch)}, so workers would cost more.")
    elif _spare_cores(account) < 1 and not blocked:
        evidence.append("The job has no core to spare, so workers would make it slower.")
    else:
        ways.append(
            "Give the DataLoader num_workers > 0 and persistent_workers=True, so that loading "
            "overlaps the step."
        )
    if place:
        name = name_of(place)
        inside = sum(time for line, time in own if function_of(line) == function_of(place))
        evidence.insert(0, f"{inside / total(waits):.0%} of that is in {name}.")
        ways.append(f"{'Or make' if ways else 'Make'} {name} cheaper, or cache its results.")
        calls = [(account.places.below(each.stack), each.exposed_ns) for each in waits]
        evidence += known_costs.library_evidence(calls)
        ways = [known_costs.advice_before(" ".join(ways), calls, name)]
    elif account.has_stacks:
        evidence.insert(0, "Most of that is the loader's own work of fetching samples one by one.")
        ways.insert(0, "Index whole batches from the tensors, with no collate for each.")
    else:
        cause = cause if stage else "input"
        ways.append(f"Make loading cheaper. {how_to_record(rank, 'stacks')} to name the function.")
    if blocked:
        evidence.append("It mostly sleeps or waits for I/O, so more workers than cores would help.")
    if stage:
        evidence.append(f"The slowest stage is {short_name(stage)}.")
    return _input(
        slices=waits,
        cause=cause,
        headline="The training thread loads its own data, and that is slow.",
        advice=" ".join(ways),
        place=place,
        settings=_SETTINGS,
        evidence=evidence,
    )


def _restarts(account: Account, waits: list[Slice], samples: list[Stated]) -> Claim | None:
    """The wait for a new worker's first batch is part of starting it."""
    loaders = account.facts.loaders
    if loaders and all(each.persistent_workers for each in loaders):
        return None
    starting = [each for each in waits if _starts_or_stops(each)]
    seen = len({account.rank.trace.tracks[sample.track].pid for sample, _ in samples})
    restarted = starting or seen > sum(each.num_workers for each in loaders) > 0
    if 4 * total(starting) < total(waits) and not (restarted and account.long_steps_holding(waits)):
        return None
    return _input(
        slices=waits,
        removes=0.85,
        cause="workers-restart",
        what="Starting and stopping workers, and waiting for their first batches, take",
        headline="The DataLoader starts its workers anew for every epoch.",
        advice="Give the DataLoader persistent_workers=True, and make it only once.",
        settings=_SETTINGS,
    )


def _transfer(account: Account, waits: list[Slice]) -> Claim | None:
    if total(s for s in waits if places.has_file(s.stack, _TRANSFER)) < MOST * total(waits):
        return None
    count = account.per_step(len(named(account.rank, "aten::set_$")))
    if 0 < count * _HAND_OVER_NS * _MOST_DELAY < total(waits):
        return None  # so few cannot take that long. Their worker was too busy to answer
    return _input(
        slices=waits,
        cause="batch-transfer",
        headline="Unpickling the workers' batches is slow: each tensor is handed over by itself.",
        advice="Stack the samples into a few large tensors in the collate function.",
        settings=_SETTINGS,
        evidence=[f"A step receives about {count:,.0f} tensors."] if count else [],
    )


def _in_workers(account: Account, waits: list[Slice], samples: list[Stated]) -> Claim:
    rank, usage, loaders = account.rank, account.facts.usage, account.facts.loaders
    working = [(_below_worker(s.stack), st) for s, st in samples if not places.is_waiting(s.stack)]
    lines = [(line, 1.0) for stack, _ in working if (line := _loading_line(stack))]
    place = heaviest_line(lines) if len(lines) >= max(len(working) / 3, MIN_SAMPLES) else None
    name, count = name_of(place), max((each.num_workers for each in loaders), default=0)
    evidence = []
    if count:
        evidence.append(f"It has num_workers={count}, and the job may use {usage.cores} cores.")
    if place:
        inside = sum(function_of(line) == function_of(place) for line, _ in lines)
        evidence.append(f"{inside} of {len(working)} samples of busy workers are in {name}.")
    cheaper = f"make {name if place else 'loading'} cheaper, or cache its results"
    blocked = sum(state in _BLOCKED for _, state in working) > MOST * len(working)
    if blocked or usage.rate(usage.idle_s) >= 1.5:
        cause, headline = "too-few-workers", "The DataLoader has too few workers to keep up."
        needed = max(count, 1) * account.step / max(account.step - total(waits), account.step / 16)
        advice = f"Raise num_workers to about {needed + 0.5:.0f}. Or {cheaper}."
        why = "The workers mostly sleep or wait for I/O." if blocked else "Some cores are idle."
        evidence.append(why)
    else:
        cause, headline = "slow-sample", "The DataLoader's workers cannot keep up."
        advice = f"{sentence(cheaper)} A higher num_workers needs idle cores."
    if place:
        calls = [(Places().below(stack), 1.0) for stack, _ in working]
        evidence += known_costs.library_evidence(calls)
        advice = known_costs.advice_before(advice, calls, name)
    elif not samples:
        advice += f" {how_to_record(rank, 'workers')} to name the function."
    if any(each.num_workers and not each.persistent_workers for each in loaders):
        advice += " If epochs are short, set persistent_workers=True too."
    stages = rank.workers.take(rank.workers.having(Role.DATA))
    if stage := rank.longest(stages, stages.self_time)[0]:
        evidence.append(f"The slowest stage is {short_name(stage)}.")
    return _input(
        slices=waits,
        cause=cause,
        what="Waiting for batches takes",
        headline=headline,
        advice=advice,
        place=place or (Frame(stage, "", 0) if stage else None),
        settings=_SETTINGS,
        evidence=evidence,
    )


def _below_worker(stack: Stack) -> Stack:
    """A forked worker still has the frames of the code that started it."""
    loops = [at for at, frame in enumerate(stack) if frame.function == "_worker_loop"]
    return stack[max(loops, default=0) :]
