"""The `-o` of the commands whose page is no capture's, and the page of a comparison."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click
from msgspec.structs import replace

from profd.cli._args import completion
from profd.cli._terminal.output import safe

if TYPE_CHECKING:
    from profd.plugins.builtin._html.comparison import Comparison


def _checked(context: click.Context, option: object, text: str | None) -> Path | None:
    """While the command line is parsed, so that a bad path costs no comparison."""
    if text is None or context.resilient_parsing:
        return None
    from profd.plugins.builtin._html._saving import check_destination

    check_destination(Path(text))
    return Path(text)


page_option = click.option(
    "-o",
    "--output",
    "page",
    metavar="FILE.html",
    callback=_checked,
    shell_complete=completion.files,
    help="Also write it as a web page.",
)


def write_page(comparison: Comparison, page: Path, quiet: bool) -> None:
    """The sentences may be as the terminal gets them: coloured, and some of them empty."""
    from profd.plugins.builtin._html.comparison import write_comparison

    sentences = [click.unstyle(sentence) for sentence in comparison.sentences if sentence]
    write_comparison(replace(comparison, sentences=sentences), page)
    if not quiet:
        click.echo(f"Wrote {safe(str(page))}")
