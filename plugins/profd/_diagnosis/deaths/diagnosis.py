"""Says which process of a job failed first, how, and which only followed."""

from __future__ import annotations

import re
import signal
from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct

from profd._diagnosis import devices
from profd._diagnosis.deaths.limits import about_limits
from profd._diagnosis.deaths.order import (
    CRASHES,
    dead_ranks,
    describe_end,
    first_failures,
    lost_its_peers,
    one_line,
    signal_name,
    typical_step_s,
    uses_nccl,
    was_stalled,
)
from profd._diagnosis.hangs import roots
from profd._diagnosis.hangs.explanation import MISMATCHES, Hang, Waiting, explain_hang, name_ranks
from profd._diagnosis.hangs.frames import may_wait_for_ranks
from profd._diagnosis.hangs.ranks import MISSING, Rank
from profd._diagnosis.memory.growth import evident_growth
from profd.agent._shared.protocol import DEVICE_OOM
from profd.model._checks import MAX_RANKS, as_type
from profd.model._errors import Invalid
from profd.model._postmortems import (
    CAUSES,
    CLEAN,
    LAUNCHER,
    OUT_OF_MEMORY,
    UNKNOWN,
    WORKER,
    Death,
    MemoryReading,
    Postmortem,
)
from profd.model._text import duration, size

_DESCRIBED = 3
_NO_MEMORY = re.compile(r"MemoryError|out of memory|allocate memory|bad_alloc", re.IGNORECASE)
_PEAK_BY_LINE = "In the next run, `profctl trigger --memory` gives a step's peak by line."
_NO_DEATH = "it has no post-mortem here, so it may still run, or be on another host (see --hosts)"
_USE_DUMPS = (
    "If torch has dumped its flight recorder, by default into ~/.cache/torch, give that folder to "
    "`profctl postmortem`."
)
_USE_FAULTHANDLER = "With PYTHONFAULTHANDLER=1, the next post-mortem has the exact line."
_CAUGHT_IN_WORKERS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE)
"""There torch's handlers take the place of faulthandler's, so that advice would not help."""
_NO_WORKER_LINE = (
    "It left no line, as when its C stack overflows. Try num_workers=0 with PYTHONFAULTHANDLER=1."
)
_WATCHDOG = "got SIGABRT from NCCL's watchdog"
_TIMED_OUT = f"timed out and {_WATCHDOG}"


class DeathDiagnosis(Struct, frozen=True, kw_only=True):
    finding: str
    """A few sentences on why the job ended."""
    culprits: tuple[int, ...] = ()
    """The ranks that failed first, or that the others hung on. Empty if that cannot be told."""
    kind: str = ""
    """The first failure's cause (docs/postmortems.md), or the kind of hang (docs/hangs.md)."""
    capture_id: str = ""
    """The capture of the first process's last steps."""
    id: str = ""
    """The post-mortem's."""
    processes: tuple[Death, ...] = ()
    """The one that explains the most comes first. For dumps, each has only a rank and a place."""
    waits: tuple[Waiting, ...] = ()
    """For a hang: who was blocked in which collective."""
    notes: tuple[str, ...] = ()


def diagnose_death(postmortem: Postmortem) -> DeathDiagnosis:
    """Explain one of the post-mortems that a `Client` or a `Fleet` lists."""
    deaths = as_type("postmortem", postmortem, Postmortem).processes
    if not deaths:
        raise Invalid("The post-mortem has no processes.")
    first, hang = first_failures(deaths), Hang()
    # gloo aborts a rank that is sent too much, so the fault may be the sender's. And a rank
    # may exit in good order, while another is still in a collective that only it has called.
    if all(d.cause == CLEAN or (d.signal == signal.SIGABRT and not d.exception) for d in first):
        hang = explain_hang([*_missing_ranks(deaths), *dead_ranks(deaths)])
    if first and hang.kind not in MISMATCHES:
        kind, hang = first[0].cause, Hang()
        culprits = sorted({death.rank for death in first if death.rank is not None})
        sentences = list(_first_failure(first, deaths))
    else:
        kind, culprits, sentences = _no_first_failure(deaths, hang)
        first = [death for death in deaths if death.rank in culprits and death.role != WORKER]
    rest = [death for death in deaths if not any(death is each for each in first)]
    if first and kind in (*CAUSES, CLEAN):
        sentences += _followers(first, rest)
    ordered = (
        *first,
        *sorted(rest, key=lambda death: (death.role == LAUNCHER, death.cause == CLEAN)),
    )
    return DeathDiagnosis(
        finding=" ".join(sentences),
        culprits=tuple(culprits),
        kind=kind,
        capture_id=next((death.capture_id for death in ordered if death.capture_id), ""),
        id=postmortem.id,
        processes=ordered,
        waits=hang.waits,
    )


def _missing_ranks(deaths: Sequence[Death]) -> list[Rank]:
    world = max(death.world_size or 0 for death in deaths)
    present = {death.rank for death in deaths if death.role != WORKER}
    absent = (number for number in range(min(world, MAX_RANKS)) if number not in present)
    return [Rank(number, None, (), MISSING, _NO_DEATH) for number in absent]


def _first_failure(first: list[Death], deaths: Sequence[Death]) -> Iterator[str]:
    death = first[0]
    subject = _capitalized(death.label)
    if len({each.rank for each in first}) > 1:
        subject = f"{name_ranks({each.rank or 0 for each in first}).capitalize()} each"
    elif death.role not in (WORKER, LAUNCHER) and death.rank is not None and deaths[1:]:
        subject += " ended first: it" if death.cause == CLEAN else " failed first: it"
    yield f"{subject} {describe_end(death).rstrip('.')}."
    yield from _place(death)
    if death.waited:
        yield f"It had been hung. {death.waited}"
    if death.first_exception:
        where = f", in {death.first_where}" if death.first_where else ""
        yield f"Behind that is {one_line(death.first_exception).rstrip('.')}{where}."
    if any(words in death.exception for words in DEVICE_OOM):
        yield from _about_device(death)
    else:
        yield from _advice(death)
        yield from list(about_limits(death)) or _about_memory(death)
    if faults := devices.faults(devices.readings(death.gauges)):
        yield f"Its GPU {faults}."


def _place(death: Death) -> Iterator[str]:
    step = f" in step {death.step}" if death.step else ""
    if death.step == 0:
        step = " before any step had ended"
    if death.cause == CLEAN:
        yield f"It left{step}, while the others still needed it."
        return
    if was_stalled(death) and not death.exception:  # an exception's time includes its cleanup
        step += f", which had lasted {duration((death.since_step_s or 0) * 1e3)}"
    inside = f", inside {death.operators[-1]}" if death.operators else ""
    if death.where and death.where_age_s is None:
        inside = "" if death.exception else inside
        yield f"That was{step}{inside}, in {death.where}.".replace("was,", "was")
    elif step or inside:
        yield f"That was{step}{inside}.".replace("was,", "was")
    if death.where and death.where_age_s is not None:
        yield f"It was last seen {duration(death.where_age_s * 1e3)} earlier, in {death.where}."
    if death.in_native_thread:
        yield "The signal came on a thread that was running no Python, so that has no line."


def _advice(death: Death) -> Iterator[str]:
    if death.cause == OUT_OF_MEMORY and death.memory:
        limit = (
            f" of a limit of {size(death.memory_limit_bytes)}" if death.memory_limit_bytes else ""
        )
        yield f"It last had {size(death.memory[-1].bytes)}{limit}."
    elif death.signal == signal.SIGKILL and not death.exception:
        yield "The kernel counted no OOM kill, so a person, a scheduler or a watchdog sent that."
    elif death.signal in CRASHES and not death.exception:
        is_rank = death.signal == signal.SIGABRT and (death.world_size or 0) > 1
        if is_rank and uses_nccl(death):
            yield "NCCL's watchdog aborts a rank on an error of CUDA's or NCCL's: see its stderr."
        elif is_rank:
            yield "gloo also aborts a rank that is sent more than it expects: see its stderr."
        elif not (death.in_native_thread or (death.frames and death.where_age_s is None)):
            is_torchs = death.role == WORKER and death.signal in _CAUGHT_IN_WORKERS
            yield _NO_WORKER_LINE if is_torchs else _USE_FAULTHANDLER
    elif "CUDA error" in death.exception:
        yield (
            "CUDA reports a kernel's fault in some later call, so the cause may be on an earlier "
            "line. CUDA_LAUNCH_BLOCKING=1 gives the exact one next time."
        )
    elif death.may_be_clean:
        yield "It showed no error, so it may have exited cleanly."
    elif death.cause == UNKNOWN:
        yield "It did not finish shutting down, so that was a signal or `os._exit`."


def _about_memory(death: Death) -> Iterator[str]:
    """The allocation that fails is seldom the one at fault."""
    ran_out = death.cause == OUT_OF_MEMORY or _NO_MEMORY.search(death.exception)
    if not (ran_out or death.signal == signal.SIGKILL):
        return
    if growth := _growth(death, death.memory):
        yield f"Its memory {growth}"
    elif ran_out:
        yield _PEAK_BY_LINE


def _growth(death: Death, curve: Sequence[MemoryReading]) -> str:
    readings = sorted(curve, key=lambda each: -each.age_s)
    ages = [each.age_s for each in readings]
    steps = [_step_at(death, age_s) for age_s in ages]
    if not (growth := evident_growth(ages, steps, [each.bytes for each in readings])):
        return ""
    return (
        f"had grown by {size(growth.bytes_per_s)} a second for the last {growth.seconds:,.0f} s. "
        "In the next run, `profctl memory` names what holds it."
    )


def _about_device(death: Death) -> Iterator[str]:
    """A reading in mid-step has that step's activations too, so only a lasting rise counts."""
    if len(readings := death.device_memory) < 2:
        yield _PEAK_BY_LINE
        return
    *earlier, last = readings
    start = max(earlier, key=lambda each: (each.bytes <= 1.1 * earlier[0].bytes, -each.age_s))
    yield f"Its tensors on the device took {size(last.bytes)} at the end."
    if growth := _growth(death, earlier):
        yield f"That {growth}"
    elif earlier[-1].bytes > 1.5 * start.bytes:  # too fast to show as a trend
        yield (
            f"That had grown from {size(start.bytes)} in the last {start.age_s:,.0f} s. In the "
            "next run, `profctl memory` names what holds it."
        )
    else:
        if peak := devices.readings(death.gauges).get("device_peak_bytes"):
            yield f"Until a second or two before, no step had needed more than {size(peak)}."
        yield _PEAK_BY_LINE


def _step_at(death: Death, age_s: float) -> int:
    """How many steps had ended that long before the death, at the pace of its last ones."""
    if not (step_s := typical_step_s(death)):
        return 0
    later_steps = max(age_s - (death.since_step_s or 0), 0) / step_s
    return int(max((death.step or 0) - later_steps, 0))


def _followers(first: list[Death], rest: list[Death]) -> Iterator[str]:
    owners = {first[0].ancestors[0]} if first[0].role == WORKER and first[0].ancestors else set()
    trainer = next((d for d in rest if d.pid in owners and d.host == first[0].host), None)
    if trainer is not None:
        yield f"Its trainer, {trainer.label}, then {describe_end(trainer).rstrip('.')}."
    elif owners:
        yield f"Its trainer, pid {owners.pop()}, is not known to have ended."
    ranks = [d for d in rest if d is not trainer and d.rank is not None and d.role != WORKER]
    if followers := [death for death in ranks if death.cause != CLEAN]:
        yield f"Then {_fates(followers, _WATCHDOG)}."


def _fates(deaths: Sequence[Death], aborted: str = _TIMED_OUT) -> str:
    """`aborted` is for NCCL's ranks. Its watchdog also ends one at once whose peer has died."""
    alike: dict[str, list[int]] = defaultdict(list)
    for death in deaths:
        if lost_its_peers(death) and uses_nccl(death) and not death.exception:
            fate = aborted if death.collectives else f"probably {aborted}"
        elif lost_its_peers(death):
            fate = "failed in a collective"
        elif death.signal is not None and not death.exception:
            fate = f"got {signal_name(death.signal)}"
        else:
            fate = describe_end(death).partition(": ")[0]
        alike[fate].append(death.rank or 0)
    parts = [f"{name_ranks(ranks)} {fate}" for fate, ranks in alike.items()]
    text = ", and ".join(parts[:_DESCRIBED])
    return f"{text}, among others" if parts[_DESCRIBED:] else text


def _no_first_failure(deaths: Sequence[Death], hang: Hang) -> tuple[str, list[int], list[str]]:
    """The ranks all lost each other, or were all stopped. Either may have ended a hang."""
    ranks = [d for d in deaths if d.rank is not None and d.role != WORKER and d.cause != CLEAN]
    if not ranks:
        return deaths[0].cause, [], list(_first_failure([deaths[0]], deaths))
    in_the_end = f"In the end, {_fates(ranks)}."
    if hang.culprits:
        is_hung = hang.kind != roots.UNREAD and any(map(was_stalled, ranks))
        finding = _hung(hang.finding) if is_hung else hang.finding
        waited = next((d.waited for d in ranks if d.rank in hang.culprits and d.waited), "")
        said = [finding, *filter(None, [waited]), in_the_end]
        return hang.kind or ranks[0].cause, list(hang.culprits), said
    if any(map(lost_its_peers, ranks)):
        sentences = [f"{_capitalized(_fates(ranks))}."]
        sentences.append(hang.finding if hang.kind else "Nothing shows which rank caused that.")
        missing = [rank.number for rank in _missing_ranks(deaths)]
        if missing and hang.kind != roots.UNREAD:
            sentences.append(f"Of {name_ranks(missing)}, {_NO_DEATH}.")
        if not any("gloo" in death.exception for death in ranks):
            sentences.append(_USE_DUMPS)
        return hang.kind or ranks[0].cause, [], sentences
    sentences = [f"The whole job was stopped from outside: {_fates(ranks)}, with no rank first."]
    if all(was_stalled(death) and may_wait_for_ranks(death.frames) for death in ranks):
        sentences.append("It may have been hung, as every rank was waiting for others.")
        if len({death.where for death in ranks}) > 1:
            return ranks[0].cause, [], [*sentences, hang.finding]
    return ranks[0].cause, [], [*sentences, *_place(ranks[0]), *filter(None, [ranks[0].waited])]


def _hung(finding: str) -> str:
    return f"The job was hung: {finding[:1].lower()}{finding[1:]}"


def _capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]
