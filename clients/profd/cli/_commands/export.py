from __future__ import annotations

from typing import Any

import click

from profd.cli._args import completion
from profd.cli._args.exports import Exports, export_options
from profd.cli._args.options import json_option, source_argument
from profd.cli._args.source import opened
from profd.cli._terminal.output import print_json


@click.command("export")
@source_argument
@click.option(
    "--format",
    "--export",
    "specs",
    multiple=True,
    metavar="NAME[:K=V]",
    shell_complete=completion.formats,
    help="Exporter to run, with its options. `profctl plugins` lists them. Repeatable.",
)
@export_options
@json_option
def command(source: str, specs: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Write a capture or a trace in another format.

    SOURCE is a capture's id, a Kineto trace, an ETDump, or a folder of them.

    \b
    Example:
      profctl export last -o trace.json.gz
      profctl export model.etdump --converter coreml --format perfetto
    """
    exports = Exports(specs or (() if flags["outputs"] else ("chrome",)), flags)
    with opened(source) as found:
        exports.run(*found)
    exports.report(quiet=as_json)
    if as_json:
        print_json({"files": exports.files, "exports": exports.results})
    raise SystemExit(exports.status)
