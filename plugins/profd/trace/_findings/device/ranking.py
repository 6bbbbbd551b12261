"""Gathers the findings of ranks with a device, and says which verdict holds without any."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import msgspec

from profd.model.summary import Verdict
from profd.trace._analysis.rank import RankTime
from profd.trace._findings import communication
from profd.trace._findings.device import idle_causes, kernel_causes, verdicts
from profd.trace._findings.device.evidence import DeviceEvidence
from profd.trace._findings.evidence import Candidate
from profd.trace._findings.failures import Failures
from profd.trace._findings.from_verdict import from_verdict
from profd.trace._findings.verdict import stalls

DETECTORS: tuple[Callable[[DeviceEvidence], None], ...] = (
    idle_causes.allocator,
    idle_causes.copies,
    idle_causes.synchronisation,
    idle_causes.cpu_operators,
    kernel_causes.optimizer,
    kernel_causes.fp32,
    kernel_causes.layout,
    kernel_causes.elementwise_chains,
    idle_causes.launch_bound,
)
CHECKED = (
    "input",
    "host code",
    "synchronisations",
    "launches",
    "copies",
    "allocations",
    "operators on the CPU",
    "tensor cores",
    "fusion",
)


def pace_setter(ranks: list[RankTime], verdict: Verdict) -> DeviceEvidence | None:
    """The straggler, or else the rank that waits least. None if the trace lacks its device."""
    waits = {r: r.per_step(r.device.exposed).sum() / r.total for r in ranks if r.device}
    late = [r for r in ranks if verdict.kind == "straggler" and r.rank.number == verdict.rank]
    rank = late[0] if len(late) == 1 else min(waits, key=waits.__getitem__, default=ranks[0])
    if rank.device is None:
        return None
    if any(r.unseen_device for r in ranks) and waits[rank] >= communication.CAUSE.min_share:
        return None
    return DeviceEvidence(rank, rank.device)


def judge_device(
    seen: DeviceEvidence,
    ranks: list[RankTime],
    by_phases: Verdict,
    others: list[Candidate],
    failures: Failures,
) -> tuple[list[Candidate], Verdict]:
    """The findings, best first, and the verdict. `others` were found by other means."""
    whose = [f"These figures are of {seen.rank.label}."] * (len(ranks) > 1)
    if verdict := verdicts.spoiled(seen):
        return others, others[0].verdict() if others else _with(verdict, whose)
    failures.detect(DETECTORS, seen)
    found = [replace(each, evidence=(*each.evidence, *whose)) for each in seen.found] + others
    judged = [seen.rank] if by_phases.kind == "straggler" else ranks
    blamed = stalls(judged, seen.length / seen.rank.total)
    for each in (c for verdict in blamed for c in from_verdict(verdict, judged)):
        if each.kind == "host-code":
            each = replace(each, evidence=(*each.evidence, *seen.tracing_caveat()))
        if not (others and each.kind == "host-code"):
            found.append(each)
    found.sort(key=lambda each: -each.saves)
    if by_phases.kind == "straggler":
        # Nothing that is done to the late rank saves more than its lead over the others.
        [first] = from_verdict(by_phases, ranks)
        rest = (each for each in found if not each.where or each.where != first.where)
        found = [first, *(replace(each, saves=min(each.saves, first.saves)) for each in rest)]
    if found:
        found[0] = replace(found[0], evidence=(*found[0].evidence, *verdicts.caveats(seen)))
        return found, found[0].verdict()
    if blamed:  # a stall that has happened once, or that the trace cannot explain
        return [], _with(blamed[0], verdicts.caveats(seen))
    return [], _with(verdicts.without_findings(seen), [*whose, *verdicts.caveats(seen)])


def _with(verdict: Verdict, evidence: list[str]) -> Verdict:
    return msgspec.structs.replace(verdict, evidence=(*verdict.evidence, *evidence))
