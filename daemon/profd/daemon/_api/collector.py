"""Turns a snapshot of the daemon into Prometheus metrics. docs/deploying.md lists them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from profd._diagnosis import devices
from profd.agent._steps.gauges import GAUGES
from profd.daemon._watch.memory_levels import MEMORY
from profd.daemon._watch.watching import CHANGE, DEATH, INCIDENT_KINDS, RECOVERY
from profd.model import Process, State
from profd.model._postmortems import CAUSES

# `job` would clash with the label that Prometheus gives to every scraped series.
_PROCESS_LABELS = ("job_name", "rank", "pid")
_ACTIVITY = "activity_seconds"


class _ProcessMetric(NamedTuple):
    family: type[CounterMetricFamily | GaugeMetricFamily]
    description: str
    read: Callable[[Process], float | None]


def _seconds(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1e3


STEP_METRICS = {
    "steps_total": _ProcessMetric(CounterMetricFamily, "Steps that have ended.", lambda p: p.step),
    "step_seconds": _ProcessMetric(
        GaugeMetricFamily, "The median duration of recent steps.", lambda p: _seconds(p.step_ms)
    ),
    "since_step_seconds": _ProcessMetric(
        GaugeMetricFamily, "Time since the last step ended.", lambda p: p.since_step_s
    ),
    "longest_step_seconds": _ProcessMetric(
        GaugeMetricFamily,
        "The longest of the last hundred steps.",
        lambda p: _seconds(p.longest_step_ms),
    ),
    "data_wait_ratio": _ProcessMetric(
        GaugeMetricFamily,
        "The share of the last hundred steps spent waiting for input.",
        lambda p: p.data_wait_share,
    ),
    "gc_ratio": _ProcessMetric(
        GaugeMetricFamily,
        "The share of the last hundred steps spent collecting garbage.",
        lambda p: p.gc_share,
    ),
}
"""The metrics `profd_process_NAME` that come from a process's step history."""


@dataclass(kw_only=True, eq=False)
class Snapshot(Collector):
    """The values for one scrape. It shares nothing mutable, so any thread may render it."""

    version: str
    agents: int
    captures_in_progress: int
    store_bytes: int
    store_limit_bytes: int
    event_counts: dict[str, int]
    trainers: tuple[Process, ...]
    activity_seconds: tuple[dict[str, float], ...]
    """For each of the trainers, by kind of activity."""

    def render(self) -> bytes:
        """The page, in Prometheus's text format."""
        # Not the library's global registry, which would add series about Python and this process.
        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        for name, description, value in (
            ("agents", "Connected agents.", self.agents),
            ("captures_in_progress", "Captures that have not ended.", self.captures_in_progress),
            ("store_bytes", "The size of the store.", self.store_bytes),
            ("store_limit_bytes", "The size limit of the store.", self.store_limit_bytes),
        ):
            yield GaugeMetricFamily(f"profd_{name}", description, value=value)
        build = GaugeMetricFamily("profd_build_info", "Always 1.", labels=["version"])
        build.add_metric([self.version], 1)
        yield build
        yield from self._event_counters()
        up = GaugeMetricFamily(
            "profd_process_up", "Whether the process's agent answered.", labels=_PROCESS_LABELS
        )
        for process in self.trainers:
            up.add_metric(_labels(process), int(not process.stale))
        yield up
        answered = [process for process in self.trainers if not process.stale]
        yield from _step_metrics(answered)
        yield from _gauge_metrics(answered)
        yield self._activity_counter()

    def _activity_counter(self) -> Metric:
        family = CounterMetricFamily(
            f"profd_process_{_ACTIVITY}_total",
            "Wall time since the agent started, by kind of activity.",
            labels=(*_PROCESS_LABELS, "kind"),
        )
        for process, totals in zip(self.trainers, self.activity_seconds, strict=True):
            for kind, seconds in totals.items():
                family.add_metric([*_labels(process), kind], seconds)
        return family

    def _event_counters(self) -> Iterator[Metric]:
        captures = CounterMetricFamily(
            "profd_captures_total", "Captures that have ended.", labels=["state"]
        )
        for state in (state.value for state in State if state.final):
            captures.add_metric([state], self.event_counts.get(f"capture.{state}", 0))
        incidents = CounterMetricFamily(
            "profd_incidents_total", "Incidents that have been reported.", labels=["kind"]
        )
        for kind in (*INCIDENT_KINDS, DEATH, MEMORY, CHANGE, RECOVERY):
            incidents.add_metric([kind], self.event_counts.get(f"incident.{kind}", 0))
        deaths = CounterMetricFamily(
            "profd_deaths_total", "Processes that have ended abnormally.", labels=["cause"]
        )
        for cause in CAUSES:
            deaths.add_metric([cause], self.event_counts.get(f"death.{cause}", 0))
        yield from (captures, incidents, deaths)


def _step_metrics(processes: list[Process]) -> Iterator[Metric]:
    for name, metric in STEP_METRICS.items():
        family = metric.family(f"profd_process_{name}", metric.description, labels=_PROCESS_LABELS)
        for process in processes:
            if (value := metric.read(process)) is not None:
                family.add_metric(_labels(process), value)
        yield family


def _gauge_metrics(processes: list[Process]) -> Iterator[Metric]:
    """One metric for each gauge, including the gauges that only a later agent knows."""
    families = {name: _gauge_family(name) for name in GAUGES}
    for process in processes:
        for gauge in process.gauges:
            # A gauge must not repeat a metric's name: a scraper may then reject the whole page.
            if gauge.name not in (*STEP_METRICS, _ACTIVITY):
                if gauge.name not in families:
                    families[gauge.name] = _gauge_family(gauge.name)
                families[gauge.name].add_metric(_labels(process), gauge.value)
    yield from families.values()


def _gauge_family(name: str) -> GaugeMetricFamily:
    description = devices.DESCRIPTIONS.get(name, "Reported by the process's agent.")
    description = GAUGES[name].description if name in GAUGES else description
    return GaugeMetricFamily(f"profd_process_{name}", description, labels=_PROCESS_LABELS)


def _labels(process: Process) -> list[str]:
    return [process.job, "" if process.rank is None else str(process.rank), str(process.pid)]
