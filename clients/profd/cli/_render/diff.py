"""Prints what changed between two traces."""

from __future__ import annotations

from collections.abc import Sequence

import click

from profd.cli._terminal.layout import print_paragraph, shortened
from profd.cli._terminal.output import note, safe, styled
from profd.cli._terminal.table import print_table
from profd.model._text import duration, plural, size, without_folders
from profd.model.diff import Change, Diff, FindingChange, LineChange, MemoryChange

_SAMPLED = "Samples show where each second goes, and not which side is faster."
_COMPARE = "`profctl compare` runs both versions in turns, and so can tell more."
_WORTH_SAYING = 0.05
STATUSES = {"gone": "Gone:    ", "new": "New:     ", "remains": "Remains: "}
_BUSY_CORES = 0.25


def print_diff(diff: Diff, names: Sequence[str], rows: int) -> None:
    for warning in diff.warnings:
        note(f"Warning: {warning}")
    for letter, name, side in zip("AB", names, (diff.a, diff.b), strict=True):
        steps = plural(side.steps, "step") if side.steps else "no steps"
        steps = "sampled" if diff.sampled else steps
        kind = f", {side.verdict.kind}" * bool(side.verdict.headline)
        click.echo(f"{letter}: {safe(name)} ({steps}{kind})")
    headline, *sentences = describe_diff(diff)
    click.echo(f"\n{headline}")
    for sentence in sentences:
        print_paragraph(sentence)
    click.echo()
    for finding in diff.findings:
        print_paragraph(describe_finding(finding, diff.changes), STATUSES[finding.status])
    if diff.findings:
        click.echo()
    phases = [change for change in (diff.step, *diff.phases) if change.a_ms or change.b_ms]
    phases = phases[diff.sampled :]
    table = [
        (c.name, *_times(c), _noise(c), "*" if c.significance == "change" else "") for c in phases
    ]
    if not diff.sampled and any(_matters(side.machine_ms, diff) for side in (diff.a, diff.b)):
        machine = _durations(diff.a.machine_ms or 0, diff.b.machine_ms or 0)
        table[:1] = [("the job's step", *table[0][1:]), ("the machine", *machine, None, "")]
    title = "Each second" if diff.sampled else "Mean step"
    print_table((title, ">A", ">B", ">Change", ">Noise", ""), table)
    _print_spread(diff)
    print_memory(diff.memory)
    print_lines(diff.lines, rows)
    if not (diff.phases or diff.changes):  # as of two runs
        return
    noise_known = any(c.noise_ms is not None for c in (*diff.phases, *diff.changes))
    shown = [c for c in diff.changes if (c.significance == "change" if noise_known else c.delta_ms)]
    click.echo()
    if shown:
        print_table(
            ("Changed" if noise_known else "Largest differences", ">A", ">B", ">Change", ">Calls"),
            [(shortened(c.name), *_times(c), _calls(c)) for c in shown[:rows]],
        )
    if len(shown) > rows:
        click.echo(f"and {len(shown) - rows:,} more, which --top shows")
    if not noise_known and diff.step.noise_ms is None:
        click.echo()
        periods = "3 periods" if max(diff.a.period, diff.b.period) > 1 else "3 steps"
        minimum = "10 samples" if diff.sampled else periods
        print_paragraph(f"Telling change from noise takes at least {minimum} on each side.")
    elif noise_known and not shown:
        print_paragraph("No function, operator, scope or kernel changed by more than its noise.")


def describe_diff(diff: Diff) -> list[str]:
    """The headline, which may be coloured, and the sentences that follow it."""
    about_step = (_headline, _describe_doubt, _describe_machine, _describe_periods, _describe_tail)
    sentences = [_SAMPLED] if diff.sampled else [describe(diff) for describe in about_step]
    return list(filter(None, (*sentences, *map(describe_memory, diff.memory))))


def print_lines(lines: Sequence[LineChange], rows: int) -> None:
    """Prints a blank line and the first `rows` of them, or nothing if there are none."""
    if not lines[:rows]:
        return
    click.echo()
    print_table(
        ("Line", ">A", ">B", ">Change", ">Noise"),
        [(without_folders(c.where), *_durations(c.a_ms, c.b_ms), _noise(c)) for c in lines[:rows]],
    )
    if len(lines) > rows:
        click.echo(f"and {len(lines) - rows:,} more, which --top shows")


def _print_spread(diff: Diff) -> None:
    if (a := diff.a.tail) and (b := diff.b.tail):
        rows = (
            ("median", a.median_ms, b.median_ms),
            ("p90", a.p90_ms, b.p90_ms),
            ("p99", a.p99_ms, b.p99_ms),
            ("slowest", a.max_ms, b.max_ms),
        )
        click.echo()
        print_table(
            ("Steps", ">A", ">B", ">Change"), [(name, *_durations(x, y)) for name, x, y in rows]
        )


def print_memory(memory: Sequence[MemoryChange]) -> None:
    rows = []
    for each in memory:
        a, b = each.a_bytes, each.b_bytes
        change = None if a is None or b is None else "-+"[b >= a] + size(abs(b - a))
        sizes = (None if side is None else size(side) for side in (a, b))
        rows.append((each.name, *sizes, change, "*" if each.significance == "change" else ""))
    if rows:
        click.echo()
        print_table(("Memory", ">A", ">B", ">Change", ""), rows)


def _describe_tail(diff: Diff) -> str:
    tail, a, b = diff.tail, diff.a.tail, diff.b.tail
    if not (tail and a and b) or tail.significance == "noise":
        return ""
    times = f"The slowest steps: {duration(tail.a_ms)} → {duration(tail.b_ms)}."
    better = tail.delta_ms < 0
    if tail.significance == "unknown":
        return (
            f"{'A' if better else 'B'} has {plural((a if better else b).spikes, 'spike')}, but "
            f"the windows are too short to tell whether the sides differ in that. {times}"
        )
    if better and a.spikes and not b.spikes:
        return f"The spikes are gone: A has {a.spikes:,}, and B has none. {times}"
    if not better and b.spikes and not a.spikes:
        return f"There are new spikes: A has none, and B has {b.spikes:,}. {times}"
    return f"B's tail is {'shorter' if better else 'longer'}. {times}"


def describe_memory(memory: MemoryChange) -> str:
    if memory.significance != "change":
        return ""
    a, b = memory.a_bytes or 0, memory.b_bytes or 0
    return f"B uses {'more' if b > a else 'less'} memory ({memory.name}): {size(a)} → {size(b)}."


def describe_finding(change: FindingChange, changes: Sequence[Change] = ()) -> str:
    sides = [side for side in (change.a, change.b) if side is not None]
    finding = sides[-1]
    facts = [finding.cause, finding.where, None if finding.rank is None else f"rank {finding.rank}"]
    if any(side.saves_ms for side in sides):
        facts.append(" → ".join(duration(side.saves_ms) for side in sides) + " a step")
    text = f"{finding.headline} [{', '.join(filter(None, facts))}]"
    name = f"{(finding.where or '').partition(' (')[0]} ("
    same = (c for c in changes if c.kind == "function" and c.name.startswith(name))
    if not sides[1:] and any(abs(c.delta_ms) < min(c.a_ms, c.b_ms) / 4 for c in same):
        text += " Its time has hardly changed, but its share of the step has."
    return text


def _headline(diff: Diff) -> str:
    step, tail = diff.step, diff.tail
    times = f"{duration(step.a_ms)} → {duration(step.b_ms)}"
    direction = "slower" if step.delta_ms > 0 else "faster"
    if step.significance == "change":
        word = styled(direction, fg="red" if step.delta_ms > 0 else "green", bold=True)
        return f"B is {word}: {times} ({diff.change:+.0%}, {_interval(diff)})."
    if step.significance == "unknown" and (diff.change is None or diff.low is not None):
        return f"Cannot tell whether the job has changed: {times}."
    if step.significance == "unknown" and step.delta_ms:
        return f"B may be {direction}: {times} ({diff.change:+.0%})."
    if tail and tail.significance == "change":
        word = "slower" if tail.delta_ms > 0 else "faster"
        return f"B is {word} in its slowest steps. The mean step is within its noise: {times}."
    is_own = any(_matters(side.machine_ms, diff) for side in (diff.a, diff.b))
    return f"No clear change in the {'job' if is_own else 'step'}: {times}."


def _interval(diff: Diff) -> str:
    return f"between {diff.low:+.0%} and {diff.high:+.0%}"


def _describe_doubt(diff: Diff) -> str:
    if diff.step.significance == "change":
        return ""
    if diff.low is None:
        return f"These steps cannot tell a change from noise. {_COMPARE}"
    if diff.step.significance == "unknown":
        return f"The machine may have made a difference of this size, or hidden one. {_COMPARE}"
    return f"These steps cannot tell a change {_interval(diff)} from none. {_COMPARE}"


def _describe_machine(diff: Diff) -> str:
    a, b, said = diff.a, diff.b, []
    cores = a.foreign_cores or 0, b.foreign_cores or 0
    # Its workers or OpenMP's threads may have waited, although the training thread did not.
    may_explain = (
        diff.step.significance != "change" and max(cores) >= _BUSY_CORES and _is_wide(diff)
    )
    if may_explain or _matters(a.core_wait_ms, diff) or _matters(b.core_wait_ms, diff):
        opening = "The machine was busy: other" if max(cores) >= _BUSY_CORES else "Other"
        if a.foreign_cores is not None:
            said.append(
                f"{opening} processes used {cores[0]:.1f} of A's cores and {cores[1]:.1f} of B's."
            )
        said.append(
            f"A step waited for a core for {duration(a.core_wait_ms or 0)} "
            f"in A and {duration(b.core_wait_ms or 0)} in B."
        )
    if (ratio := diff.machine_slowdown) and (excess := max(ratio, 1 / ratio) - 1) >= _WORTH_SAYING:
        said.append(
            f"The same operators took {excess:.0%} longer in {'B' if ratio > 1 else 'A'}, so its "
            "machine seems to have run slower."
        )
    if said and (_matters(a.machine_ms, diff) or _matters(b.machine_ms, diff)):
        said.append("The job's step leaves the machine's part out, and all other times include it.")
    return " ".join(said)


def _describe_periods(diff: Diff) -> str:
    sides = {x: side for x, side in (("A", diff.a), ("B", diff.b)) if side.period > 1}
    for letter, side in sides.items():
        if (steps := len(side.lengths_ms)) < side.period:
            return (
                f"The job repeats every {side.period} steps, and {letter} has only {steps}. "
                f"Capture {5 * side.period} or more."
            )
    if not sides:
        return ""
    every = " and ".join(f"every {side.period} steps in {x}" for x, side in sides.items())
    every = f"every {diff.a.period} steps" if diff.a.period == diff.b.period else every
    text = f"The job repeats {every}, so whole periods are compared."
    if diff.step.noise_ms is not None and all(each.noise_ms is None for each in diff.phases):
        text += " Too few past steps have operators to judge those. A window has them all."
    return text


def _matters(ms: float | None, diff: Diff) -> bool:
    return (ms or 0) > _WORTH_SAYING * min(diff.step.a_ms, diff.step.b_ms)


def _is_wide(diff: Diff) -> bool:
    return diff.low is None or diff.high is None or diff.high - diff.low > 0.5


def _times(change: Change) -> tuple[str, str, str]:
    return _durations(change.a_ms, change.b_ms)


def _durations(a_ms: float, b_ms: float) -> tuple[str, str, str]:
    return (
        duration(a_ms),
        duration(b_ms),
        ("-" if b_ms < a_ms else "+") + duration(abs(b_ms - a_ms)),
    )


def _noise(change: Change | LineChange) -> str | None:
    return None if change.noise_ms is None else f"±{duration(change.noise_ms)}"


def _calls(change: Change) -> str | None:
    if change.a_calls is None or change.b_calls is None:
        return None
    counts = (f"{calls:,.1f}".removesuffix(".0") for calls in (change.a_calls, change.b_calls))
    return " → ".join(dict.fromkeys(counts))
