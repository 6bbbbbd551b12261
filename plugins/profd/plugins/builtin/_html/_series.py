"""Prepares two sides' steps, or their losses, to be drawn on one chart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from profd.model._text import duration

Series = Sequence[tuple[int, float]]
"""Steps' numbers, each with a value."""
_Floats = NDArray[np.float64]

_MAX_POINTS = 240
# A few steps of this many times the median would flatten the others, so the axis ends below them.
_FAR_LONGER = 3
_FEW = 0.25
# A loss that diverges must not overflow a sum, or the page's axis.
_LARGEST = 1e300


def step_chart(sides: Sequence[Series]) -> dict[str, Any] | None:
    """`usual` is the highest value that the axis must reach. `above` counts the steps over it."""
    arrays = [_sorted(side) for side in sides]
    if not (chart := _chart(arrays)):
        return None
    lengths = [values[np.isfinite(values)] for _, values in arrays]
    usual = max((longest_usual(each) for each in lengths if len(each)), default=0.0)
    for side, own in zip(chart["sides"], lengths, strict=True):
        if len(own):
            mean = float(own.mean())
            side.update(mean=mean, mean_text=duration(mean), above=int((own > usual).sum()))
    return {**chart, "usual": usual}


def loss_chart(sides: Sequence[Series]) -> dict[str, Any] | None:
    return _chart([_sorted(side) for side in sides])


def _sorted(series: Series) -> tuple[_Floats, _Floats]:
    """What is not finite becomes NaN."""
    numbers, values = np.array(series, np.float64).reshape(-1, 2).T
    values = np.where(np.isfinite(values), values.clip(-_LARGEST, _LARGEST), np.nan)
    order = np.argsort(numbers, kind="stable")
    return numbers[order], values[order]


def longest_usual(lengths: _Floats) -> float:
    """The longest, apart from a few that are far longer than the rest."""
    limit = max(_FAR_LONGER * np.median(lengths), np.quantile(lengths, 1 - _FEW, method="lower"))
    return float(lengths[lengths <= limit].max(initial=0))


def _chart(sides: Sequence[tuple[_Floats, _Floats]]) -> dict[str, Any] | None:
    """A point's `x` is a share of the chart's width. Both sides are grouped alike."""
    spans = [(numbers[0], numbers[-1]) for numbers, _ in sides if len(numbers)]
    if not spans:
        return None
    firsts, lasts = np.array(spans).T
    # Two windows of one job may be thousands of steps apart. Each then starts at the left edge.
    by_number = bool(lasts.min() - firsts.max() >= (lasts - firsts).min() / 2)
    width = int(lasts.max() - firsts.min() if by_number else (lasts - firsts).max())
    is_long = max(len(numbers) for numbers, _ in sides) > _MAX_POINTS
    group = width // _MAX_POINTS + 1 if is_long else 1
    drawn = []
    for numbers, values in sides:
        offsets = numbers - (firsts.min() if by_number else numbers[:1])
        parts = np.split(np.arange(len(numbers)), np.flatnonzero(np.diff(offsets // group)) + 1)
        points = [
            {"x": float(offsets[part].mean() / width) if width else 0.5}
            | _point(numbers[part], values[part])
            for part in parts
            if len(part)
        ]
        missing = numbers[np.isnan(values)]
        drawn.append(
            {
                "count": len(numbers),
                "points": points,
                "not_finite": len(missing),
                "first_not_finite": int(missing[0]) if len(missing) else None,
            }
        )
    first = int(firsts.min()) if by_number else None
    return {"sides": drawn, "first": first, "width": width, "group": group}


def _point(numbers: _Floats, values: _Floats) -> dict[str, Any]:
    point: dict[str, Any] = {"first": int(numbers[0]), "last": int(numbers[-1]), "mean": None}
    if not np.isnan(values).all():
        point.update(
            mean=float(np.nanmean(values)),
            low=float(np.nanmin(values)),
            high=float(np.nanmax(values)),
            highest=int(numbers[np.nanargmax(values)]),
        )
    return point
