"""Of ranks that disagree, finds those that left the order of calls that the job had kept to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from profd.model._hangs.ranks import Rank

# The values of `Departure.basis`.
MAJORITY, PEERS, HABIT = "majority", "peers", "habit"

Departure = tuple[list[int], str]
"""The ranks, and what tells them apart. With no basis, nothing does, and all are listed."""

_RECENT = 12
_CONTEXTS = (1, 2, 6)


def minority(values: Mapping[int, object]) -> list[int]:
    """The ranks whose value is not the most common one. Empty if two values tie for that."""
    (usual, most), *others = Counter(values.values()).most_common(2) or [(None, 0)]
    if not others or others[0][1] == most:
        return []
    return sorted(rank for rank, value in values.items() if value != usual)


def departed(suspects: Collection[int], ranks: Mapping[int, Rank], by_size: bool) -> Departure:
    """First by what the other ranks did at the same point, then by what each did before."""
    for with_sizes in (True,) if by_size else (False, True):
        calls = {
            number: [each if with_sizes else each.partition("|")[0] for each in rank.record.history]
            for number, rank in ranks.items()
        }
        if odd := _against_peers(suspects, ranks, calls):
            return odd, PEERS
        for context in _CONTEXTS:
            odd = sorted(number for number in suspects if _is_new(calls[number], context))
            if 0 < len(odd) < len(suspects):
                return odd, HABIT
    return sorted(suspects), ""


def _against_peers(
    suspects: Collection[int], ranks: Mapping[int, Rank], calls: Mapping[int, Sequence[str]]
) -> list[int]:
    """Where ranks run the same code, their nth calls are equal until one of them departs."""
    spans = {
        number: range(rank.record.first_index, rank.record.first_index + len(calls[number]))
        for number, rank in ranks.items()
    }
    if not (known := [spans[number] for number in suspects if spans[number]]):
        return []
    start, stop = max(span.start for span in known), min(span.stop for span in known)
    peers = set(ranks)
    for index in range(start, stop):
        made = {n: calls[n][index - spans[n].start] for n in peers if index in spans[n]}
        own = {made[number] for number in suspects if number in made}
        if len(own) > 1:
            odd = [number for number in minority(made) if number in suspects]
            return odd if stop - index <= _RECENT and len(odd) < len(suspects) else []
        peers -= {number for number, call in made.items() if call not in own}
    return []


def _is_new(calls: Sequence[str], context: int) -> bool:
    """Whether a recent run of calls is the first of its kind, just after one that was not."""
    runs = [tuple(calls[at - context : at]) for at in range(context, len(calls) + 1)]
    first = {run: at for at, run in reversed(list(enumerate(runs)))}
    recent = range(max(len(runs) - _RECENT, 1), len(runs))
    return any(first[runs[at]] == at and first[runs[at - 1]] < at - 1 for at in recent)
