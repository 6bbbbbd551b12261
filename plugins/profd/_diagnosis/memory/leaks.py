"""Shares out one process's growth among the holders that its agent found."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from profd._diagnosis.memory.growth import SETTLING_BYTES, Growth
from profd.model import Leak
from profd.model._memory_report import Holder, MemoryReport

_MIN_SHARE = 0.1
_EXPLAINED_SHARE = 0.6
_MIN_UNEXPLAINED_S = 6.0
_MAX_GAPS = 1.5
"""For each byte that is kept, malloc can lose about as much again, in gaps that it cannot reuse."""
_MIN_HIDDEN_BYTES = 16 << 20
_GRAPH_ADVICE = "Keep `.item()` or `.detach()` of it, or compute it under `torch.no_grad()`."
_BOUND_ADVICE = "Empty it from time to time, give it a limit, or keep only a running total."
_ADVICE_BY_TYPE = {
    "cycle": (
        "`itertools.cycle` keeps every item of its first pass, to repeat them. Use a generator "
        "with `while True: yield from loader`."
    ),
    "_tee": "`itertools.tee` keeps each item until all of its iterators have passed it. Drop one.",
}
_KNOWN_AS = {"cycle": "itertools.cycle", "_tee": "itertools.tee", "partial": "functools.partial"}
_UNKNOWN_ADVICE = (
    "Native code, a library's own cache or old cycles may hold it, or the heap may be fragmented. "
    "Try `gc.collect()` every few steps, MALLOC_ARENA_MAX=2 or jemalloc, and memray with --native."
)


class Evidence(NamedTuple):
    pid: int
    report: MemoryReport
    growth: Growth
    """Of all its memory: its own, shared, and on devices."""
    steps_per_s: float
    age_s: float
    """Since its first step."""
    copied: Growth = Growth()
    """For a worker: of the pages that it has copied from its trainer."""


def find_leaks(seen: Evidence) -> list[Leak]:
    rate = seen.growth.bytes_per_s
    growing = [each for each in seen.report.holders if each.kind == "growing"]
    left = rate - sum(_rate_of(seen, each) for each in growing)
    found = {id(each): _leak(seen, each) for each in growing if _is_leaking(seen, each)}
    # A holder with a limit whose items cannot be measured may account for the rest.
    is_filling = any(
        each.is_bounded and (each.has_graph or (each.length and not each.items)) for each in growing
    )
    if rate and left > (1 - _EXPLAINED_SHARE) * rate and not is_filling:
        seconds = seen.growth.seconds
        if (holder := _likeliest(seen.report, left)) is not None:
            found[id(holder)] = _leak(seen, holder, left + _rate_of(seen, holder))
        elif (
            left * seconds >= SETTLING_BYTES
            and seconds >= _MIN_UNEXPLAINED_S
            and left > _MAX_GAPS * sum(leak.bytes_per_s for leak in found.values())
        ):
            text = "No Python object that profd can reach explains it."
            found[0] = _with_rate(
                seen, left, kind="unknown", description=text, advice=_UNKNOWN_ADVICE
            )
    leaks = (*found.values(), *_copy_on_write(seen))
    return sorted(leaks, key=lambda leak: (leak.kind == "unknown", -leak.bytes_per_s))


def _rate_of(seen: Evidence, holder: Holder) -> float:
    """At the job's usual pace, which it may not have kept while it was watched."""
    return holder.bytes_per_step * seen.steps_per_s or holder.bytes_per_s


def _is_leaking(seen: Evidence, holder: Holder) -> bool:
    """The heap's own swings can hide a slow leak, but not that a holder has never been emptied."""
    rate, total = _rate_of(seen, holder), seen.growth.bytes_per_s
    since_start = rate * seen.age_s
    was_never_emptied = max(_MIN_HIDDEN_BYTES, 0.7 * since_start) <= holder.bytes <= 3 * since_start
    return not holder.is_bounded and (rate >= _MIN_SHARE * total > 0 or was_never_emptied)


def _likeliest(report: MemoryReport, rate: float) -> Holder | None:
    """Of those whose rate cannot be measured. Any job has some garbage, so that must be heavy."""
    gain = rate * report.seconds
    growing = [each for each in report.holders if each.kind == "growing"]
    candidates = (
        *(each for each in growing if each.has_graph),
        *(each for each in report.holders if each.kind == "cycles" and each.bytes >= gain / 2),
        *(each for each in report.holders if each.kind == "carried"),
        *(each for each in growing if each.opaque),
    )
    return next(iter(candidates), None)


def _leak(seen: Evidence, holder: Holder, rate: float | None = None) -> Leak:
    """Without a rate, it is the holder's own."""
    name, subject = holder.name, _subject(holder)
    if holder.kind == "cycles":
        kind, text = "cycles", f"Objects of class {name} are in cycles that wait for a collection."
        advice = "Break the cycle or use a weakref, or call `gc.collect()` every few steps."
    elif holder.kind == "carried":
        kind, advice = "graph", _GRAPH_ADVICE
        text = f"{subject} is computed from itself, so it probably holds every step's graph."
    elif holder.length:
        kind, advice = "graph" if holder.has_graph else "container", _BOUND_ADVICE
        items = f"{holder.opaque} objects" if rate and holder.opaque else holder.items
        if holder.has_graph:
            items, advice = "tensors with their graphs", _GRAPH_ADVICE
            if 2 * _rate_of(seen, holder) >= (rate or 0):  # the values themselves are most of it
                advice = f"{_BOUND_ADVICE} {advice}"
        text, advice = gaining(holder, items), _ADVICE_BY_TYPE.get(holder.type, advice)
    else:
        kind, advice = "buffer", _GRAPH_ADVICE if holder.has_graph else _BOUND_ADVICE
        text = f"{subject} is {_a(holder.type)} that keeps getting larger."
    if rate and kind == "graph":
        text += " A graph cannot be weighed, so this rate includes the gaps it leaves in the heap."
    fields = {"holder": name, "where": holder.where, "description": text}
    return _with_rate(seen, rate or _rate_of(seen, holder), kind=kind, advice=advice, **fields)


def gaining(holder: Holder, items: str) -> str:
    return (
        f"{_subject(holder)} is {_a(holder.type)} that keeps gaining {items}, and has "
        f"{holder.length:,} items."
    )


def _copy_on_write(seen: Evidence) -> Iterator[Leak]:
    large = [each for each in seen.report.holders if each.kind == "large"]
    holder = max(large, key=lambda each: each.bytes, default=None)
    if holder is not None and seen.copied.bytes_per_s and holder.bytes >= seen.copied.gain / 2:
        text = (
            f"{_subject(holder)} is {_a(holder.type)} of {holder.length:,} Python "
            "objects. Reading one "
            "changes its reference count, so each worker comes to copy all of their pages."
        )
        yield _with_rate(
            seen,
            seen.copied.bytes_per_s,
            kind="copy_on_write",
            holder=holder.name,
            where=holder.where,
            description=text,
            advice="Keep that data in a numpy array, a tensor or an Arrow table.",
        )


def _a(noun: str) -> str:
    noun = _KNOWN_AS.get(noun, noun)
    return f"{'an' if noun[:1].lower() in 'aeio' else 'a'} {noun}"


def _subject(holder: Holder) -> str:
    owner = f" of {holder.owner}" if holder.name.startswith("self.") else ""
    return f"`{holder.name}`{owner}"


def _with_rate(seen: Evidence, rate: float, **fields: Any) -> Leak:
    per_step = rate / seen.steps_per_s if seen.steps_per_s else None
    return Leak(pid=seen.pid, bytes_per_s=rate, bytes_per_step=per_step, **fields)
