"""From a trace to an answer.

`_calls` says what each span is, `_rank` lays one rank's time out in phases, `_verdict` weighs
those, and `_summary` and `_diff` turn them into plain values.
"""

from profd.trace._analysis._diff import diff
from profd.trace._analysis._summary import summarize

__all__ = ["diff", "summarize"]
