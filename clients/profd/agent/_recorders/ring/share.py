"""Chooses the share of steps whose operators are recorded, so that recording keeps its budget."""

from __future__ import annotations

RECORD_NS = 250
"""What a record costs the job, with torch's part. An operator has two or three."""
TOTAL = 0.02
"""What all that is always on may add. Operators get what the link thread leaves of it."""
SAMPLES = 0.005
"""What the link thread takes until that is measured. It is mostly for stack samples."""
BUDGET = 0.006
"""What a share of a dense job's operators may add. It is lower, to allow for a slower machine."""
_MIN_RECORDS, _MIN_NS = 2000, 100_000_000
"""One of these must be reached before a load is estimated, as records are counted by the chunk."""


class Share:
    def __init__(self) -> None:
        self.value = 1.0
        self._load = 0.0
        """What recording every operator would add to the job's time."""
        self._records = self._time_on = 0

    def observe(self, records: int, time_on: int, period_ns: float, spent: float = SAMPLES) -> None:
        """Count more records, made in this many nanoseconds of a job that repeats at this period.

        `spent` is the share of the time that the agent takes otherwise.
        The load follows a rise at once, and a fall by halves.
        """
        self._records += records
        self._time_on += time_on
        enough = self._records >= _MIN_RECORDS or self._time_on >= _MIN_NS
        if enough and self._time_on >= max(period_ns, 1):
            cost = self._records * RECORD_NS
            load = cost / max(self._time_on - cost, self._time_on / 2)
            self._load = max(load, (load + self._load) / 2)
            self._records = self._time_on = 0
            # The further the load is over the room, the less is known of what a record costs.
            fits = min(max(TOTAL - spent, BUDGET) / max(self._load, BUDGET), 1)
            self.value = max(fits * fits, BUDGET / max(self._load, BUDGET))
