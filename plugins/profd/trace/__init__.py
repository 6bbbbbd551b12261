"""Captures, Kineto traces and ETDumps as one columnar `Trace`, and what can be learnt from it.

    trace = load("trace.json.gz")
    for op in summarize(trace).ops[:5]:
        print(op.name, op.self_us)

docs/exporting.md describes the model.
"""

from profd.trace._check import Checked, CheckedTarget, check
from profd.trace._clocks import Clocks, Converter
from profd.trace._errors import TraceError
from profd.trace._load import load
from profd.trace._model import (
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
from profd.trace._summary import summarize

__all__ = [
    "Checked",
    "CheckedTarget",
    "Clocks",
    "Converter",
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
    "check",
    "lay_out",
    "load",
    "printable",
    "summarize",
]
