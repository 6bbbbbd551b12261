"""Loads captures, Kineto traces and ETDumps into one columnar `Trace`, and analyses it.

    summary = summarize(load("trace.json.gz"))
    print(summary.verdict.headline)
    for op in summary.ops[:5]:
        print(op.name, op.self_us)

docs/python.md describes the model, and docs/slow.md the analysis.
"""

from profd.trace._check import check as check  # for the daemon, and not public
from profd.trace._clocks import Clocks, Converter
from profd.trace._diff import diff
from profd.trace._errors import TraceError
from profd.trace._model import (
    CounterSeries,
    Event,
    Events,
    Frame,
    Kind,
    Rank,
    Sample,
    Step,
    Trace,
    Track,
    printable,
)
from profd.trace._nesting import Layout, lay_out
from profd.trace._readers.load import load
from profd.trace._summary import summarize

__all__ = [
    "Clocks",
    "Converter",
    "CounterSeries",
    "Event",
    "Events",
    "Frame",
    "Kind",
    "Layout",
    "Rank",
    "Sample",
    "Step",
    "Trace",
    "TraceError",
    "Track",
    "diff",
    "lay_out",
    "load",
    "printable",
    "summarize",
]
