"""Shows a summary in a notebook: static HTML in the notebook's own colours, with no script."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING

from profd.model._text import duration, plural

if TYPE_CHECKING:
    from profd.model.summary import Finding, Summary, Verdict

_ROWS = 8
_MAX_NAME = 200
# Jupyter and Colab would otherwise typeset what stands between two dollar signs.
_NO_MATH = "tex2jax_ignore mathjax_ignore"


def summary_html(summary: Summary) -> str:
    first, later = summary.findings[:1], summary.findings[1:]
    parts = [f"<p><b>Warning:</b> {_prose(warning)}</p>" for warning in summary.warnings[:_ROWS]]
    parts.append(_explanation(f"Verdict: {summary.verdict.kind}", *first or [summary.verdict]))
    parts += [
        _explanation(f"Finding {number}: {finding.cause}", finding)
        for number, finding in enumerate(later, 2)
    ]
    ranks = [(r.label, f"{len(r.steps):,}", duration(r.median_step_ms)) for r in summary.ranks]
    lines = [
        (line.where or "(not sampled)", duration(line.step_ms), next(iter(line.states), ""))
        for line in summary.lines
    ]
    ops = [
        (op.name, f"{op.calls:,}", duration(op.self_us / 1e3), duration(op.total_us / 1e3))
        for op in summary.ops
    ]
    parts.append(_table(("Rank", "Steps", "Median step"), ranks, "ranks"))
    parts.append(_table(("Line", "Per step", "Mostly"), lines, "lines"))
    parts.append(_table(("Operator", "Calls", "Self", "Total"), ops, "ops"))
    return f'<div class="{_NO_MATH}">{"".join(parts)}</div>'


def _explanation(title: str, found: Finding | Verdict) -> str:
    title += "" if found.rank is None else f" (rank {found.rank})"
    items = [_prose(sentence) for sentence in found.evidence]
    items += [f"<b>Where:</b> <code>{escape(found.where)}</code>"] if found.where else []
    items += [f"<b>Try:</b> {_prose(found.advice)}"] if found.advice else []
    if saves := getattr(found, "saves_ms", 0):
        items.append(f"<b>Saves:</b> about {duration(saves)} of the mean step")
    listed = "".join(f"<li>{item}</li>" for item in items)
    return f"<h4>{escape(title)}</h4><p>{escape(found.headline)}</p><ul>{listed}</ul>"


def _prose(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]], name: str) -> str:
    if not rows:
        return ""
    body = "".join(_row("td", row) for row in rows[:_ROWS])
    rest = f"<p>{plural(len(rows), 'row')} in all: <code>to_pandas({name!r})</code></p>"
    table = f"<table><thead>{_row('th', headings)}</thead><tbody>{body}</tbody></table>"
    return table + rest if len(rows) > _ROWS else table


def _row(tag: str, cells: Iterable[str]) -> str:
    first, *rest = (escape(cell[:_MAX_NAME]) for cell in cells)
    others = "".join(f"<{tag}>{cell}</{tag}>" for cell in rest)
    return f'<tr><{tag} style="text-align: left">{first}</{tag}>{others}</tr>'
