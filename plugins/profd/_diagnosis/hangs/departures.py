"""Of ranks that disagree, finds those that left the order of calls that the job had kept to."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from profd._diagnosis.hangs.ranks import Rank

# What can set a culprit apart.
MAJORITY, PEERS, HABIT, ABORT, OWN_SIZE = "majority", "peers", "habit", "abort", "own size"

Departure = tuple[list[int], str]
"""The ranks, and what tells them apart. With no basis, nothing does, and all are listed."""

_RECENT = 12
_JUST = 6


class _Sign(NamedTuple):
    ranks: list[int]
    basis: str = ""
    age: int = 0
    """How many calls ago it showed."""


def minority(values: Mapping[int, object]) -> list[int]:
    """The ranks whose value is not the most common one. Empty if two values tie for that."""
    (usual, most), *others = Counter(values.values()).most_common(2) or [(None, 0)]
    if not others or others[0][1] == most:
        return []
    return sorted(rank for rank, value in values.items() if value != usual)


def departed(suspects: Collection[int], ranks: Mapping[int, Rank], by_size: bool) -> Departure:
    """By what the other ranks did at the same point, or by what each did before.

    The latest sign decides. An earlier one, such as a first evaluation, did no harm.
    """
    for with_sizes in (True,) if by_size else (False, True):
        calls = {
            number: [each if with_sizes else each.partition("|")[0] for each in rank.record.history]
            for number, rank in ranks.items()
        }
        signs = [_against_peers(suspects, ranks, calls, spell) for spell in (list, _renumbered)]
        if with_sizes:
            signs.append(_Sign([n for n in suspects if has_new_size(ranks[n])], HABIT, 0))
        else:
            signs.append(_against_habit(suspects, calls))
        if telling := [sign for sign in signs if 0 < len(sign.ranks) < len(suspects)]:
            latest = min(telling, key=lambda sign: sign.age)
            return sorted(latest.ranks), latest.basis
    odd = [n for n in with_own_size(ranks.values(), ()) if n in suspects] if by_size else []
    return (odd, OWN_SIZE) if len(odd) == 1 else (sorted(suspects), "")


def has_new_size(rank: Rank) -> bool:
    """Whether its last call has a new size, after a time in which such calls had no new ones."""
    calls = [each.partition("|") for each in rank.record.history]
    last = calls[-1] if calls else None
    while calls and calls[-1] == last:  # gloo makes a reduce_scatter out of several calls
        calls.pop()
    earlier = [size for kind, _, size in calls if last and kind == last[0]]
    known = set(earlier[: (len(earlier) + 1) // 2])
    return (
        last is not None and len(earlier) > 1 and last[2] not in known and known.issuperset(earlier)
    )


def with_own_size(ranks: Iterable[Rank], ahead: Collection[int]) -> list[int]:
    """Those that have just passed a size that no other rank has, and had not done so before.

    The last call of one that is `ahead` does not count: its peers may yet pass the same size.
    """
    calls = {r.number: [each.rpartition("|")[2] for each in r.record.history] for r in ranks}
    ever = Counter(call for each in calls.values() for call in set(each))
    lately = Counter(call for each in calls.values() for call in set(each[-2 * _JUST :]))
    return [
        number
        for number, each in calls.items()
        if any(lately[call] == 1 for call in each[-_JUST : len(each) - (number in ahead)])
        and all(ever[call] > 1 for call in each[-4 * _JUST : -_JUST])
    ]


def _against_peers(
    suspects: Collection[int],
    ranks: Mapping[int, Rank],
    calls: Mapping[int, Sequence[str]],
    spell: Callable[[Sequence[str]], Sequence[object]],
) -> _Sign:
    """Where ranks run the same code, their nth calls are equal until one of them departs."""
    firsts = {number: rank.record.first_index for number, rank in ranks.items()}
    if not (known := [number for number in suspects if calls[number]]):
        return _Sign([])
    start = max(firsts[number] for number in known)
    length = min(firsts[number] + len(calls[number]) for number in known) - start
    peers = {n: spell(calls[n][start - firsts[n] :]) for n in ranks if firsts[n] <= start}
    for index in range(length):
        made = {number: each[index] for number, each in peers.items() if index < len(each)}
        own = {made[number] for number in known}
        if len(own) > 1:
            odd = [number for number in minority(made) if number in suspects]
            age = length - 1 - index
            return _Sign(odd if index and age < _RECENT else [], PEERS, age)
        peers = {number: peers[number] for number, call in made.items() if call in own}
    return _Sign([])


def _renumbered(calls: Iterable[str]) -> list[tuple[int, str]]:
    """Ranks may number their groups differently, so count those in the order of their use.

    The first that was made is the default group in all of them.
    """
    numbers = {"0": 0}
    parts = (call.partition(" ") for call in calls)
    return [(numbers.setdefault(group, len(numbers)), rest) for group, _, rest in parts]


def _against_habit(suspects: Collection[int], calls: Mapping[int, Sequence[str]]) -> _Sign:
    surprises = {number: found for number in suspects if (found := _last_surprise(calls[number]))}
    best = min(surprises.values(), default=(0, 0))
    return _Sign([number for number, each in surprises.items() if each == best], HABIT, best[0])


def _last_surprise(calls: Sequence[str]) -> tuple[int, int] | None:
    """The latest call that came after a run of calls which had always been followed by another.

    Returns how many calls ago that was, and the length of the shortest such run.
    """
    letters: dict[str, str] = {}
    text = "".join(letters.setdefault(call, chr(len(letters))) for call in calls)
    while len(text) > 2 and text.count(text[-2]) == 1:  # nothing is expected after a first call
        text = text[:-2] + text[-1]
    for age in range(min(_RECENT, len(text) - 2)):
        past, call = text[: -age - 1], text[-age - 1]
        length = 1 + bisect_left(
            range(1, len(past)),
            True,
            key=lambda n: past[-n:] + call not in past,
        )
        if past[-length:] in past[:-1] and (not age or call in past):
            return age, length
    return None
