"""Finds the manual's examples. CONTRIBUTING.md gives the convention."""

import re
import shlex
from itertools import takewhile
from typing import NamedTuple

import click

from profd.cli._main import profctl
from profd.daemon.main import main as profd
from tests.support.site import ROOT

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, *sorted(ROOT.glob("docs/dev/*.md"))]
_FENCE = re.compile(r"^ *```(\w*)( no-run)?\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_CALL = re.compile(r"(?:^|&&|\|)\s*(?:sudo |\w+=\S* )*((?:profctl|profd)(?: .*|$))")
_NEEDS_MORE = re.compile(r"--hosts|--slurm-job|--k8s-selector|torchrun|^profd")


class Block(NamedTuple):
    page: str
    language: str
    runs: bool
    text: str


class Line(NamedTuple):
    page: str
    runs: bool
    text: str

    @property
    def words(self):
        """Of the call of profctl or profd in it."""
        words = shlex.split(_CALL.search(self.text)[1], comments=True)
        return list(takewhile(lambda word: word not in ("|", "&&", "&", ">"), words))


def blocks(*languages):
    return [
        Block(str(page.relative_to(ROOT)), language, not marked, text)
        for page in PAGES
        for language, marked, text in _FENCE.findall(page.read_text())
        if language in languages
    ]


def command_lines():
    found = []
    for block in blocks("sh", "text"):
        lines = block.text.replace("\\\n", " ").splitlines()
        if block.language == "text":
            lines = [line[2:] for line in lines if line.startswith("$ ")]
        for text in filter(_CALL.search, lines):
            line = Line(block.page, block.runs and block.language == "sh", text)
            found.append(
                line._replace(runs=False) if _NEEDS_MORE.search(shlex.join(line.words)) else line
            )
    return found


def filled_in(text, pid, capture_id):
    text = re.sub(r"--pid \w+", f"--pid {pid}", text)
    return re.sub(r"(?<!--pid )\b(SOURCE|ID|[0-9a-f]{8})\b", capture_id, text)


def parse(words):
    """Raises click's error if the real command would refuse these words."""
    name, *arguments = words
    command = {"profctl": profctl, "profd": profd}[name]
    while isinstance(command, click.Group):
        context = click.Context(command, allow_interspersed_args=False)
        _, rest, _ = command.make_parser(context).parse_args(list(arguments))
        name, command, arguments = command.resolve_command(context, rest)
    command.make_context(name, arguments)
