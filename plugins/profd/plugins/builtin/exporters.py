"""The built-in formats. Each imports its writer only when it exports, so listing is quick."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from profd.trace import Trace


@dataclass(frozen=True)
class Chrome:
    """Chrome trace JSON, for Perfetto, chrome://tracing and HolisticTraceAnalysis."""

    suffix: ClassVar[str] = ".json"
    other_suffixes: ClassVar[tuple[str, ...]] = (".json.gz",)

    per_rank: bool = False
    """Write one file for each rank, as HolisticTraceAnalysis needs."""
    gzip: bool = False
    """Compress the file, and add `.gz` to its name."""

    def export(self, trace: Trace, destination: Path) -> list[Path]:
        from profd.plugins.builtin._chrome import write_merged, write_per_rank

        if self.gzip and destination.suffix.lower() != ".gz":
            destination = destination.with_name(destination.name + ".gz")
        return (write_per_rank if self.per_rank else write_merged)(trace, destination)


@dataclass(frozen=True)
class Html:
    """A report in one file that works offline: findings, charts, tables and a timeline."""

    suffix: ClassVar[str] = ".html"
    other_suffixes: ClassVar[tuple[str, ...]] = (".htm",)

    full_trace: bool = True
    """Include the whole trace, which "Save trace" and "Open in Perfetto" need."""
    source: bool = True
    """Quote the lines of code around each finding, if their files are on this host."""

    def export(self, trace: Trace, destination: Path) -> list[Path]:
        from profd.plugins.builtin._html import write

        write(trace, destination, self.full_trace, self.source)
        return [destination]


@dataclass(frozen=True)
class Markdown:
    """The answer, its source lines and the job's settings, to paste into an issue or a chat."""

    suffix: ClassVar[str] = ".md"

    source: bool = True
    """Quote the lines of code around each finding, if their files are on this host."""

    def export(self, trace: Trace, destination: Path) -> list[Path]:
        from profd.plugins.builtin._markdown.capture import of_trace

        destination.write_text(str(of_trace(trace, self.source)), "utf-8")
        return [destination]


class Perfetto:
    """Perfetto's own protobuf format: smaller than JSON, and quicker to open."""

    suffix: ClassVar[str] = ".pftrace"
    other_suffixes: ClassVar[tuple[str, ...]] = (".perfetto-trace",)

    def export(self, trace: Trace, destination: Path) -> list[Path]:
        from profd.plugins.builtin._perfetto import write

        write(trace, destination)
        return [destination]


class Speedscope:
    """Flame graphs for speedscope, one for each thread."""

    suffix: ClassVar[str] = ".speedscope.json"

    def export(self, trace: Trace, destination: Path) -> list[Path]:
        from profd.plugins.builtin._speedscope import write

        write(trace, destination)
        return [destination]
