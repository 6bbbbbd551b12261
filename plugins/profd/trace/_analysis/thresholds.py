"""The few ideas that the analysis and the rules share, each defined once."""

SIGNIFICANT = 0.15
"""The share of the step that a finding must save. Two runs of one job differ by less."""
SIGNIFICANT_WITH_DEVICE = 0.1
"""A device shows exactly which time is lost, and its pace hardly drifts."""
DOMINANT = 0.4
"""From this share of the step on, work that every healthy job does is worth a finding."""
MOST = 0.5
"""The share of some time that lets one line, state or call speak for it."""

MIN_STEPS = 3
"""With fewer steps than this, what recurs cannot be told from what happened once."""
MIN_SAMPLES = 3
"""No finding rests on fewer stack samples than this."""
FEW_SAMPLES = 20
"""With fewer, a share of the step can be off by a quarter, and the answer says so."""

LONG_GAP_NS = 200_000
"""Python takes microseconds from one operator to the next. Longer gaps are something else."""
LARGE_OPERATOR_NS = 30_000
"""An operator that takes this long is computing: that is several times the cost of its call."""
TIME_SLICE_NS = 25_000_000
"""More than a thread loses at a time by waiting for a core."""
STALL_NS = 100_000_000
"""No scheduler keeps a thread waiting this long, so it is a stall even if it occurs once."""
