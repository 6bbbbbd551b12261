"""A few steps are far longer than the others, and run something that those do not."""

from __future__ import annotations

from collections.abc import Iterator

from profd._diagnosis import places
from profd._diagnosis.places import function_of, heaviest_line
from profd.trace._analysis.account import Account
from profd.trace._analysis.slices import Slice, total, totals
from profd.trace._analysis.thresholds import DOMINANT, STALL_NS
from profd.trace._findings import known_costs
from profd.trace._findings.rule import Claim, Need, Tier, rule
from profd.trace._findings.wording import name_of

_SLOW_FACTOR = 3
_USUAL_SHARE = 0.1


@rule("periodic and growing costs", Tier.MODEL, Need.STACKS)
def slow_steps(account: Account) -> Iterator[Claim]:
    """Past steps are often asked for because of a slow one, however little it adds to the mean."""
    rank, usual = account.rank, account.pace.usual
    slow = rank.lengths >= max(_SLOW_FACTOR * usual, usual + STALL_NS)
    if not slow.any() or rank.by_clock or rank.is_blind:
        return

    def functions(each: Slice) -> set[tuple[str, str]]:
        return set(map(function_of, account.places.chain(each.stack)))

    others = [each for each in account.slices if not slow[each.step] and each.stack]
    elsewhere = totals((name, each.exposed_ns) for each in others for name in functions(each))
    inside = account.select(test=lambda each: slow[each.step] and each.stack)
    excess = float((rank.lengths[slow] - usual).sum()) / len(rank.lengths)
    held = totals((name, each.exposed_ns) for each in inside for name in functions(each))
    rare = _USUAL_SHARE * total(others)
    telling = {
        name
        for name, time in held.items()
        if time >= DOMINANT * excess and elsewhere.get(name, 0) <= rare
    }
    slices = [each for each in inside if functions(each) & telling]
    chains = (
        [f for f in account.places.chain(s.stack) if function_of(f) in telling] for s in slices
    )
    place = heaviest_line(
        [(places.most_telling(c), s.exposed_ns) for c, s in zip(chains, slices, strict=True)]
    )
    if place and len(slices) >= 2:
        yield known_costs.PERIODIC.claim(
            name_of(place), slices=slices, place=place, urgent=True, exact=True
        )
