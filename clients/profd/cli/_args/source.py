"""A SOURCE on the command line: a trace file, a folder of them, or a capture's id."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from profd.cli._args.last import resolved
from profd.cli._args.options import converter_flags
from profd.client._stored import downloaded, find_capture
from profd.model import NotFound
from profd.model._records import ID_OR_LAST

if TYPE_CHECKING:
    from profd.trace import Trace

_SUFFIXES = re.compile(r"(\.(pt|trace|json|etdump|etdp|gz|zst))+$", re.IGNORECASE)


class Source(NamedTuple):
    path: Path
    stem: str
    """The base name for files that are exported from it."""


@contextmanager
def opened(text: str) -> Iterator[Source]:
    """Finds a source, downloading it if it is a capture. A file or folder needs no daemon."""
    if os.path.exists(text):
        path = Path(text)
        yield Source(path, f"profd-{_SUFFIXES.sub('', path.resolve().name)}")
        return
    if not ID_OR_LAST.fullmatch(text):
        raise NotFound(
            f"There is no file, folder or capture {text!r}. `profctl captures` lists the captures."
        )
    from profd.client import Client

    with Client() as client:
        capture_id = find_capture(client, resolved(client, text))
        with downloaded(client, capture_id) as folder:
            yield Source(folder, f"profd-{capture_id}")


def read(texts: Iterable[str], flags: dict[str, Any]) -> dict[str, Trace]:
    """The trace of each source. Takes the values of `converter_options` out of `flags`."""
    from profd.plugins import Conversion
    from profd.trace import load

    traces = {}
    # Converters run in this process, and anything they print must stay out of stdout.
    with redirect_stdout(sys.stderr):
        clocks = Conversion.parse(*converter_flags(flags)).clocks()
        for text in dict.fromkeys(texts):
            with opened(text) as found:
                traces[text] = load(found.path, clocks)
    return traces
