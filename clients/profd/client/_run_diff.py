"""`diff` of two runs, or of two periods of one. It is the comparison that explains a change."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from functools import partial
from math import hypot, isfinite

from profd._diagnosis.history.periods import ERRORS, Period, compare
from profd.agent._shared.protocol import MEMORY
from profd.model import Bucket, Run
from profd.model.diff import Change, Diff, LineChange, Side, Significance
from profd.model.summary import Verdict
from profd.trace._diff import memory
from profd.trace._diff.lines import read_if_older
from profd.trace._diff.source_lines import Read, match_lines

_MIN_BUCKETS = 3
_SAME = 0.05
_TOO_SHORT = "a side has only a few seconds of steps, too few to tell a change from noise"


def diff_runs(a: Run, b: Run) -> Diff:
    """Each must have buckets, with their lines."""
    buckets = _settled(a), _settled(b)
    if a.id == b.id:
        before, after = map(Period, buckets)
    else:
        old, new = ({line.where for each in side for line in each.lines} for side in buckets)
        keys = match_lines(old, new, _reader(a), _reader(b))
        before, after = (Period(side, of.get) for side, of in zip(buckets, keys, strict=True))
    shift, measured = compare(before, after), after.step_ms - before.step_ms
    noise = ERRORS * hypot(before.step_error_ms, after.step_error_ms)
    is_judged = isfinite(noise) and min(map(len, buckets)) >= _MIN_BUCKETS
    # What no line accounts for may be the job's, or the machine's.
    ends = (measured - noise, measured + noise, shift.own_ms)
    low, high = (max(end / before.step_ms, -1) for end in (min(ends), max(ends)))
    significance: Significance = "noise" if max(-low, high) < _SAME else "unknown"
    significance = "change" if low * high > 0 else significance
    significance = significance if is_judged else "unknown"
    return Diff(
        a=_side(before),
        b=_side(after),
        step=Change(
            name="step",
            kind="step",
            a_ms=before.step_ms,
            b_ms=after.step_ms,
            delta_ms=measured,
            noise_ms=noise if is_judged else None,
            significance=significance,
        ),
        phases=(),
        changes=(),
        warnings=() if is_judged else (_TOO_SHORT,),
        memory=memory.compare(*map(_memory, buckets)),
        lines=tuple(
            LineChange(
                where=line.where or line.state,
                change_ms=line.after_ms - line.before_ms,
                a_ms=line.before_ms,
                b_ms=line.after_ms,
                noise_ms=line.noise_ms,
            )
            for line in shift.lines
        ),
        change=measured / before.step_ms,
        low=low if is_judged else None,
        high=high if is_judged else None,
    )


def _settled(run: Run) -> Sequence[Bucket]:
    """Without the run's warm-up, or a last moment of which a death has left no samples."""
    found = [each for each in run.buckets if each.samples] or run.buckets
    return found[found[0].step <= 1 and len(found) > _MIN_BUCKETS :]


def _reader(run: Run) -> Read:
    return partial(read_if_older, run.started) if run.host == socket.gethostname() else lambda _: ()


def _side(period: Period) -> Side:
    return Side(steps=period.steps, verdict=Verdict(), core_wait_ms=period.core_wait_ms)


def _memory(buckets: Sequence[Bucket]) -> dict[str, int]:
    sizes = [g.value for each in buckets for g in each.gauges if g.name == MEMORY]
    return {"resident": int(max(sizes))} if sizes else {}
