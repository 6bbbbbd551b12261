from __future__ import annotations

import os
import webbrowser
from typing import Any

import click

from profd.cli._args.exports import Exports, export_options
from profd.cli._args.options import json_option, source_argument
from profd.cli._args.source import opened
from profd.cli._terminal.output import note, print_json


@click.command("open")
@source_argument
@export_options
@json_option
def command(source: str, as_json: bool, **flags: Any) -> None:
    """Write the HTML report, and show it in a browser.

    SOURCE is a capture's id, a Kineto trace, an ETDump, or a folder of them. The report is one
    file that works offline. It goes into the current folder, unless you give -o.

    \b
    Example:
      profctl open last
      BROWSER=firefox profctl open traces/ -o report.html
    """
    exports = Exports(("html",), flags)
    with opened(source) as found:
        exports.run(*found)
    exports.report(quiet=as_json)
    pages = [file for result in exports.results if result.name == "html" for file in result.files]
    shown = bool(pages) and _has_browser() and webbrowser.open(pages[0].absolute().as_uri())
    if pages and not shown:
        note("There is no browser here. Copy the file to a machine with one, or set BROWSER.")
    if as_json:
        print_json({"files": exports.files, "opened": shown})
    raise SystemExit(exports.status)


def _has_browser() -> bool:
    """With no display, Python would pick a text browser, which cannot run the page."""
    return any(os.environ.get(name) for name in ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))
