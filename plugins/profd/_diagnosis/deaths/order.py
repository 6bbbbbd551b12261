"""Which deaths belong to one post-mortem, and which of them only followed from another."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable, Sequence
from statistics import median

from msgspec.structs import replace

from profd._diagnosis.hangs.frames import collective_in, in_training_step, may_wait_for_ranks
from profd._diagnosis.hangs.ranks import ABORTED, DEAD, GIL_HELD, LEFT, Rank
from profd.agent._shared.stall import stall_threshold_s
from profd.model._postmortems import CLEAN, LAUNCHER, OUT_OF_MEMORY, WORKER, Death, Postmortem
from profd.model._stacks import ProcessStacks

RANKS_WITHIN_S = 3600.0
"""A rank may wait for a dead one until its collective times out: half an hour by default."""
_FAMILY_WITHIN_S = 120.0
_TOGETHER_S = 1.0
_SAME_FAULT_S = 5.0
_STALLED_S = 10.0
_UNSAMPLED_S = 2.0
"""An agent that can run takes several samples a second."""

CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)
_MEANINGS = {
    signal.SIGHUP: "as when its terminal closes",
    signal.SIGSEGV: "a segmentation fault",
    signal.SIGBUS: "a bus error",
    signal.SIGABRT: "an abort in native code",
    signal.SIGILL: "an illegal instruction",
    signal.SIGFPE: "an arithmetic fault in native code",
}
_PEER_ERROR = re.compile(
    r"/gloo/transport/|Dist(Backend|Network|Store)Error|monitoredBarrier|NCCL (error|communicator)"
    r"|Watchdog caught collective|timeout caused pair closure"
)
_OWN_ERROR = re.compile(
    r"CUDA (error|out of memory)|[Uu]nhandled cuda error|Cuda failure|ncclInvalid(Usage|Argument)"
)
"""NCCL reports these in the same way as a lost peer."""
_RULE = re.compile("[-=]{8,}")
_DEVICE_SIZES = re.compile(r".{0,60}CUDA out of memory\..{0,160}? is free")
_MAX_LINE = 240
_UNRECORDED = ("send", "recv", "monitored_barrier")
_INTERRUPT = re.compile(r"KeyboardInterrupt|SignalException|.* is killed by signal: Terminated")


def describe_end(death: Death) -> str:
    """What happened to the process, to follow its name."""
    if death.cause == OUT_OF_MEMORY:
        return "was killed by the kernel's OOM killer"
    if death.exception:
        return f"raised {one_line(death.exception)}"
    if death.signal is not None:
        meaning = next((text for number, text in _MEANINGS.items() if number == death.signal), "")
        return f"was killed by {signal_name(death.signal)}" + (f", {meaning}" if meaning else "")
    if death.exit_status is not None:
        return f"exited with status {death.exit_status}"
    return "ended in a way that is unknown"


def describe_place(death: Death) -> str:
    """A sample only shows where the process had been. Empty if nothing is known."""
    return death.where and f"{'in' if death.where_age_s is None else 'last seen in'} {death.where}"


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def belongs(death: Death, others: Sequence[Death]) -> bool:
    """Whether a process ended with these. One that torchrun restarted never lived beside them."""
    lasting = [other for other in others if other.role != WORKER] or others
    if any(death.started > other.ended or other.started > death.ended for other in lasting):
        return False
    if any(_is_family(death, other) for other in others):
        return True
    ranks = (other.rank for other in others if other.role != WORKER)
    is_new = death.role == WORKER or death.rank not in ranks
    return is_new and any(_is_peer(death, other) for other in others)


def merged(postmortems: Iterable[Postmortem]) -> list[Postmortem]:
    """Join the parts that several hosts, or a daemon and its successor, have of one run."""
    found: list[Postmortem] = []
    for part in sorted(postmortems, key=lambda each: each.processes[0].time):
        ranks = [death for death in part.processes if death.role not in (WORKER, LAUNCHER)]
        for at in reversed(range(len(found))):
            others = [death for death in found[at].processes if death.role != WORKER]
            if ranks and belongs(ranks[0], others):
                found[at] = with_deaths(found[at], part.processes)
                break
        else:
            found.append(part)
    return found


def with_deaths(postmortem: Postmortem, deaths: Iterable[Death]) -> Postmortem:
    """A death takes the place of an earlier account of it."""
    by_process = {(d.host, d.pid, d.started): d for d in (*postmortem.processes, *deaths)}
    return replace(postmortem, processes=tuple(sorted(by_process.values(), key=lambda d: d.time)))


def is_peer_error(exception: str) -> bool:
    return bool(_PEER_ERROR.search(exception)) and not _OWN_ERROR.search(exception)


def lost_its_peers(death: Death) -> bool:
    """Whether it failed in talking to other ranks, or was aborted while it waited for them."""
    if death.exception:
        return any(map(is_peer_error, (death.exception, death.first_exception)))
    waited = death.since_step_s or 0
    is_waiting = waited > _STALLED_S or (waited > _TOGETHER_S and may_wait_for_ranks(death.frames))
    if uses_nccl(death) and death.collectives:  # it may wait on any line
        is_waiting = any(not call.finished for call in death.collectives.calls)
    return death.signal == signal.SIGABRT and (death.world_size or 0) > 1 and is_waiting


def uses_nccl(death: Death) -> bool:
    """With no record of its collectives, a rank on a GPU is taken to."""
    if death.collectives and death.collectives.calls:
        return any(call.backend != "gloo" for call in death.collectives.calls)
    return any(gauge.name.startswith("device_") for gauge in death.gauges)


def was_stalled(death: Death) -> bool:
    return (death.since_step_s or 0) > stall_threshold_s(typical_step_s(death))


def typical_step_s(death: Death) -> float | None:
    return median(step.duration_ms for step in death.steps) / 1e3 if death.steps else None


def first_failures(deaths: Sequence[Death]) -> list[Death]:
    """The deaths that no other one caused. None if all lost their peers, or were stopped at once.

    Times alone would mislead: a rank that has raised an exception takes a while to exit, and those
    that lose their connection to it may be faster.
    """
    members = [death for death in deaths if death.role != LAUNCHER] or list(deaths)
    failed = [
        death for death in members if death.cause != CLEAN and not _is_bystander(death, deaths)
    ]
    if not failed:
        return []
    began = min(death.time for death in failed)
    first_out = min(failed, key=lambda death: death.ended)
    own = [death for death in failed if _is_own_fault(death) and death.time < began + _STALLED_S]
    outside = not (_is_own_fault(first_out) or lost_its_peers(first_out))
    is_first = first_out.time < began + _TOGETHER_S and all(d.time > first_out.time for d in own)
    if outside and is_first:
        return [] if _were_stopped_together(first_out, deaths) else [first_out]
    if own:
        first = min(own, key=lambda death: death.time)
        return [death for death in own if death is first or _is_same_fault(death, first)]
    left = [death for death in members if death.cause == CLEAN and death.time < began]
    return left[:1] if lost_its_peers(min(failed, key=lambda death: death.time)) else []


def dead_ranks(deaths: Sequence[Death]) -> list[Rank]:
    """The dead ranks of a job, for the graph of its hang. Those that only followed still wait."""
    first = {death.rank: death for death in first_failures(deaths)}
    found = []
    for death in deaths:
        if death.rank is None or death.role in (WORKER, LAUNCHER):
            continue
        record, condition = death.collectives, ""
        if death.rank in first:
            condition = ABORTED if death.signal == signal.SIGABRT and not death.exception else DEAD
        elif record is not None and record.calls and death.exception and lost_its_peers(death):
            # gloo counts the call that failed as finished.
            calls = (*record.calls[:-1], replace(record.calls[-1], finished=False))
            is_recorded = collective_in(death.frames) not in _UNRECORDED
            record = replace(record, calls=calls, time=0.0) if is_recorded else record
        place = f", {describe_place(death)}" if death.where else ""
        detail = describe_end(death) + place if condition else "it ended with no record"
        frames = () if _has_moved_on(death) else death.frames
        if not (frames or condition or record) and (death.where_age_s or 0) > _UNSAMPLED_S:
            condition = GIL_HELD
        found.append(
            Rank(
                death.rank,
                record,
                frames,
                condition,
                detail,
                step=death.step,
                is_stepping=death.cause == CLEAN or not was_stalled(death),
                has_ended=True,
                lost_its_peers=lost_its_peers(death),
                gauges=death.gauges,
                has_left=death.cause == CLEAN,
                last_call=death.last_call,
            )
        )
    return found


def with_the_dead(
    ranks: Iterable[Rank], living: Iterable[ProcessStacks], deaths: Sequence[Death]
) -> list[Rank]:
    """Add a run's dead ranks to those that were read. One that is exiting counts as dead."""
    found = {rank.number: rank for rank in ranks}
    endings = [each.ending for each in living if each.ending and each.ending.rank is not None]
    ended = {death.rank: death for death in (*endings, *deaths) if death.role != WORKER}
    others = [death for death in deaths if death.role in (WORKER, LAUNCHER)]
    for rank in dead_ranks([*others, *(d for d in ended.values() if d.role != LAUNCHER)]):
        left = Rank(rank.number, condition=LEFT, last_call=rank.last_call)
        found[rank.number] = left if rank.has_left and not rank.condition else rank
    return list(found.values())


def one_line(exception: str) -> str:
    """torch wraps a worker's traceback in its own exception, and the point of that is last."""
    first, *rest = exception.splitlines()
    if rest and "Traceback" in exception:
        return f"{first.rstrip('= ')} … {rest[-1].strip()}"
    if "CUDA error" in first and rest:  # the same hints follow each one
        return first
    if sizes := _DEVICE_SIZES.match(first):  # general advice follows
        return sizes[0]
    text = " ".join(_RULE.sub("", exception).split())
    return text if len(text) <= _MAX_LINE else f"{text[:_MAX_LINE]}…"


def _has_moved_on(death: Death) -> bool:
    """Whether its last sample is from an earlier step, or an earlier part of its last one."""
    if (age_s := death.where_age_s) is None or death.collectives:  # those were read at that place
        return False
    is_in_backward = any(name.startswith("autograd::engine") for name in death.operators)
    return (
        (death.since_step_s is not None and age_s > death.since_step_s)
        or (death.last_call is not None and death.time - age_s < death.last_call.time)
        or (is_in_backward and not in_training_step(death.frames))
    )


def _is_family(one: Death, other: Death) -> bool:
    related = one.pid in other.ancestors or other.pid in one.ancestors
    related |= one.role == other.role == WORKER and one.ancestors[:1] == other.ancestors[:1]
    return related and one.host == other.host and abs(one.time - other.ended) < _FAMILY_WITHIN_S


def _is_peer(one: Death, other: Death) -> bool:
    if one.rank is None or other.rank is None or (one.world_size or 0) < 2:
        return False
    is_near = one.job or one.host != other.host or one.ancestors[:1] == other.ancestors[:1]
    within = _FAMILY_WITHIN_S if WORKER in (one.role, other.role) else RANKS_WITHIN_S
    is_same_job = (one.job, one.world_size) == (other.job, other.world_size)
    return bool(is_near) and is_same_job and abs(one.time - other.time) < within


def _is_own_fault(death: Death) -> bool:
    """Whether nothing outside the process can have been meant to end it in this way."""
    if lost_its_peers(death) or _INTERRUPT.match(death.exception):
        return False
    return bool(death.exception) or death.cause == OUT_OF_MEMORY or death.signal in CRASHES


def _is_bystander(death: Death, deaths: Sequence[Death]) -> bool:
    """A worker that got the signal that was sent to its trainer's whole process group."""
    trainers = (d for d in deaths if d.pid in death.ancestors and d.host == death.host)
    return death.role == WORKER and any(
        (d.cause, d.signal) == (death.cause, death.signal) and d.time < death.time + _TOGETHER_S
        for d in trainers
    )


def _is_same_fault(death: Death, first: Death) -> bool:
    """Ranks run the same code, so several may come to the same error."""
    kinds = [(d.cause, d.exception.partition(":")[0], d.where, d.role) for d in (death, first)]
    return (
        bool(death.exception) and kinds[0] == kinds[1] and death.time < first.time + _SAME_FAULT_S
    )


def _were_stopped_together(first: Death, deaths: Sequence[Death]) -> bool:
    """As by Ctrl-C or a scheduler. torchrun also ends all ranks, but only after one has failed."""
    launchers = [death for death in deaths if death.role == LAUNCHER and death is not first]
    if any(death.exception and not _INTERRUPT.match(death.exception) for death in launchers):
        return False
    ranks = [death for death in deaths if death.role not in (LAUNCHER, WORKER)]
    alike = [
        death
        for death in ranks
        if (death.signal, death.exit_status) == (first.signal, first.exit_status)
        and death.time < first.time + _TOGETHER_S
    ]
    was_signalled = any(death.signal or _INTERRUPT.match(death.exception) for death in launchers)
    return len(ranks) > 1 and (was_signalled or 2 * len(alike) > len(ranks))
