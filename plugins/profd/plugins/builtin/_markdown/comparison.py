"""What changed between two runs."""

from __future__ import annotations

from profd.model._text import duration, without_folders
from profd.plugins.builtin._html.comparison import Comparison
from profd.plugins.builtin._markdown.document import Document, code, text

_LINES, _FINDINGS = 5, 6


def of_comparison(found: Comparison) -> Document:
    document = Document("A against B")
    document.say(*found.sentences, *(f"Warning: {each}." for each in found.warnings))
    if found.lines:
        document.heading("The lines that changed")
        document.items(
            f"{duration(line.a_ms)} → {duration(line.b_ms)}: {code(without_folders(line.where))}"
            for line in found.lines[:_LINES]
        )
        first = found.lines[0]
        document.place(first.where, found.started[bool(first.b_ms)])
    if found.findings:
        document.heading("Findings")
        document.items(
            f"{change.status.capitalize()}: {text(each.headline)} {code(each.where or '')}".strip()
            for change in found.findings[:_FINDINGS]
            if (each := change.b or change.a)
        )
    sides = zip("AB", found.names, found.commands or found.names, strict=True)
    document.job(
        (f"{letter}: {command or name}" for letter, name, command in sides), found.versions
    )
    return document
