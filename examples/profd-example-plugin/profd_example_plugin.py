"""An exporter and a converter for profd. pyproject.toml registers both."""

import csv
from pathlib import Path

from profd.trace import Trace, printable


class CsvExporter:
    """One line for each span that lasts at least `min_us`."""

    api_version = 1
    suffix = ".csv"

    def __init__(self, min_us: float = 0.0) -> None:
        self.min_us = min_us

    def export(self, trace: Trace, destination: Path) -> list[Path]:
        with destination.open("w", newline="", encoding="utf-8") as file:
            table = csv.writer(file)
            table.writerow(["rank", "name", "category", "duration_us"])
            for span in trace.spans():
                if span.duration >= self.min_us * 1000:
                    rank = trace.ranks[span.track.rank].number
                    table.writerow(
                        [rank, printable(span.name), span.category, span.duration / 1000]
                    )
        return [destination]


def acme(event_name: str, time: float, *, mhz: float = 800.0, target_unit: str = "ms") -> float:
    """The made-up Acme NPU, whose DMA engine counts at half the core's rate."""
    hz = mhz * 1e6 / (2 if event_name.startswith("dma") else 1)
    return time / hz * {"ns": 1e9, "us": 1e6, "ms": 1e3, "s": 1.0}[target_unit]
