"""The export options that several commands share, and the exports that they ask for."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from profd.cli._args import completion
from profd.cli._args.options import DURATION, converter_flags, converter_options, together
from profd.cli._terminal.output import COMPLETE, FAILURE, PARTIAL, note, safe
from profd.model import Invalid

if TYPE_CHECKING:
    from profd.plugins import ExportRequest, ExportResult

export_options = together(
    click.option(
        "-o",
        "--output",
        "outputs",
        multiple=True,
        metavar="PATH",
        shell_complete=completion.files,
        help="File or folder to write. A file's suffix chooses the format. Repeatable.",
    ),
    converter_options,
    click.option(
        "--export-timeout", default="10m", help="Time limit for each exporter [10m].", **DURATION
    ),
)


class Exports:
    """The exports that a command line asks for. The constructor rejects any that cannot work."""

    def __init__(self, specs: Sequence[str], flags: dict[str, Any]) -> None:
        """Takes the values of `export_options` out of `flags`."""
        outputs, self._timeout = flags.pop("outputs"), flags.pop("export_timeout")
        units = converter_flags(flags)
        self.wanted = bool(specs or outputs)
        self.results: list[ExportResult] = []
        if not self.wanted:
            if units[0]:
                raise Invalid("--converter applies to an export. Add -o, or use `profctl export`.")
            return
        from profd.plugins import Conversion

        for output in outputs:
            if (not output or output.endswith("/")) and not os.path.isdir(output):
                raise Invalid(
                    f"Cannot write into {output!r}: there is no such folder. Create it first."
                )
        if self._timeout <= 0:
            raise Invalid("--export-timeout must be more than zero.")
        self._specs, self._outputs = specs, list(dict.fromkeys(map(Path, outputs)))
        self._conversion = Conversion.parse(*units)
        self._plan("profd")

    def run(self, source: Path, stem: str) -> None:
        from profd.plugins import export

        self.results = export(source, self._plan(stem), self._conversion, self._timeout)

    def _plan(self, stem: str) -> list[ExportRequest]:
        from profd.plugins._plan import plan_outputs

        return plan_outputs(self._specs, self._outputs, stem)

    @property
    def files(self) -> list[Path]:
        return [file.absolute() for result in self.results for file in result.files]

    @property
    def status(self) -> int:
        """The command's exit status, going by the exports alone."""
        failed = [result for result in self.results if result.error]
        return COMPLETE if not failed else FAILURE if failed == self.results else PARTIAL

    def report(self, quiet: bool) -> None:
        for warning in dict.fromkeys(w for result in self.results for w in result.warnings):
            note(f"Warning: {warning}")
        for result in self.results:
            if result.error:
                note(f"Error: the {result.name} export failed: {result.error.rstrip('.')}.")
            for file in () if quiet else result.files:
                click.echo(f"Wrote {safe(str(file))}")
