"""Builds Markdown in which no text of a job's can become markup, a link or a mention."""

from __future__ import annotations

import re
from collections.abc import Iterable
from importlib.metadata import version

from profd._diagnosis.frames import parse_place, printable
from profd.model._secrets import mask
from profd.model.summary import Finding, Verdict
from profd.plugins.builtin._source import excerpt

_MAX_TEXT = 1500
_WORD = re.compile(r"`([^`]+)`([.,:;]?)(?!\S)|[^\s\[]*\[[0-9, ]+\]\S*|\S+")
_ACTS = re.compile(
    r"[\\`*\[\]<>&|~$@#]|(?<![^\W_])_|_(?![^\W_])|://|www\.|(?i:gh)-[0-9]|:\w+:|^[-+=]+$"
)
_LIST_NUMBER = re.compile(r"^([0-9]+)([.)])(?= |$)")


def text(sentence: str) -> str:
    """A word that could act as markup becomes code, which reads better unrendered than escapes."""

    def word(match: re.Match[str]) -> str:
        if match[1]:
            return code(match[1]) + match[2]
        if not _ACTS.search(match[0]):
            return match[0]
        bare = match[0].rstrip(".,;") or match[0]
        return code(bare) + match[0][len(bare) :]

    return _LIST_NUMBER.sub(r"\1\\\2", _WORD.sub(word, _one_line(sentence)))


def code(words: str) -> str:
    words = _one_line(words)
    fence, pad = _fence(words, 1), " " * ("`" in words)
    return f"{fence}{pad}{words}{pad}{fence}" if words else ""


class Document:
    def __init__(self, title: str, quotes_source: bool = True) -> None:
        self._blocks = [f"## {text(title)}"]
        self._quotes_source = quotes_source

    def heading(self, title: str) -> None:
        self._blocks.append(f"### {text(title)}")

    def say(self, *sentences: str) -> None:
        if said := " ".join(filter(None, map(text, sentences))):
            self._blocks.append(said)

    def items(self, items: Iterable[str]) -> None:
        """Each is Markdown already."""
        if lines := [f"- {item}" for item in items if item]:
            self._blocks.append("\n".join(lines))

    def block(self, lines: Iterable[str]) -> None:
        if content := "\n".join(map(_visible, lines)):
            fence = _fence(content, 3)
            self._blocks.append(f"{fence}text\n{content}\n{fence}")

    def place(self, where: str | None, started: float | None) -> None:
        """With its source, if that is on this host. `started` is when the job read its code."""
        if not where:
            return
        self._blocks.append(f"In {code(where)}")
        frame = parse_place(where) if self._quotes_source else None
        found = excerpt(frame, started) if frame else {}
        if "lines" in found:
            numbered = enumerate(found["lines"], found["first"])
            self.block(f"{' >'[n == found['line']]}{n:4}  {line}".rstrip() for n, line in numbered)
            self.say(found["note"])

    def finding(self, found: Finding | Verdict, started: float | None) -> None:
        self.say(found.headline)
        self.items(map(text, found.evidence))
        self.place(found.where, started)
        self.say(found.advice and f"Try: {found.advice}")

    def job(self, commands: Iterable[str], versions: Iterable[str], *settings: str) -> None:
        self.heading("The job")
        self.block(commands)
        known = [*dict.fromkeys(filter(None, versions)), f"written by profd {version('profd')}"]
        self.items([text("; ".join(known)), *map(text, settings)])

    def __str__(self) -> str:
        return "\n\n".join(self._blocks) + "\n"


def _one_line(words: str) -> str:
    line = _visible(" ".join(words.split()))
    return line if len(line) <= _MAX_TEXT else f"{line[:_MAX_TEXT]}…"


def _visible(line: str) -> str:
    line = mask(printable(line)).expandtabs()
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)


def _fence(content: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])
