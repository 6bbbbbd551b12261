"""The `-o` of the commands whose page is no capture's, and the page of a comparison."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from profd.cli._args import completion
from profd.cli._terminal.output import safe

if TYPE_CHECKING:
    from profd.plugins.builtin._html.comparison import Comparison


def output_option(help_text: str, *suffixes: str) -> Callable[[Any], Any]:
    def checked(context: click.Context, option: object, text: str | None) -> Path | None:
        """While the command line is parsed, so that a bad path costs no comparison."""
        if text is None or context.resilient_parsing:
            return None
        from profd.plugins.builtin._saving import check_destination

        check_destination(Path(text), suffixes)
        return Path(text)

    return click.option(
        *("-o", "--output", "page"),
        metavar="FILE",
        callback=checked,
        shell_complete=completion.files,
        help=help_text,
    )


page_option = output_option("Also write a web page (.html), or Markdown (.md).", ".html", ".md")


def is_markdown(path: Path) -> bool:
    return path.name.lower().endswith(".md")


def write_markdown(document: object, path: Path) -> None:
    from profd.plugins.builtin._saving import save

    save(str(document), path)


def write_page(comparison: Comparison, page: Path, quiet: bool) -> None:
    """The sentences may be as the terminal gets them: coloured, and some of them empty."""
    from profd.plugins.builtin._html.comparison import write_comparison
    from profd.plugins.builtin._markdown.comparison import of_comparison

    sentences = [click.unstyle(sentence) for sentence in comparison.sentences if sentence]
    comparison = replace(comparison, sentences=sentences)
    if is_markdown(page):
        write_markdown(of_comparison(comparison), page)
    else:
        write_comparison(comparison, page)
    say_written(page, quiet)


def say_written(page: Path, quiet: bool) -> None:
    if not quiet:
        click.echo(f"Wrote {safe(str(page))}")
