"""A trace's findings, and what the job was set to."""

from __future__ import annotations

from collections.abc import Iterator

from profd.model._text import duration, plural, without_folders
from profd.model.summary import PHASE_TITLES, Summary
from profd.plugins.builtin._html import _job
from profd.plugins.builtin._markdown.document import Document, code, text
from profd.plugins.builtin._markdown.postmortem import add_death
from profd.trace import Trace, summarize
from profd.trace._analysis.facts import Facts, read_facts

_FINDINGS, _LINES = 3, 5


def of_trace(trace: Trace, quotes_source: bool) -> Document:
    summary, death = summarize(trace), _job.diagnosis(trace)
    started = _job.job_start(trace, min((step.start for step in trace.steps), default=0))
    document = Document("Why the job ended" if death else "Where the step goes", quotes_source)
    if death:
        add_death(document, death)
        document.heading("Its earlier steps" if _job.died_later(trace) else "Its last steps")
    document.say(_steps(summary), *(f"Warning: {each}." for each in summary.warnings[:_FINDINGS]))
    for number, finding in enumerate(summary.findings[:_FINDINGS], 1):
        whose = "" if finding.rank is None else f" on rank {finding.rank}"
        gain = f", about {duration(finding.saves_ms)} a step" * bool(finding.saves_ms)
        document.heading(f"Finding {number}: {finding.cause}{whose}{gain}")
        document.finding(finding, started)
    if not summary.findings:
        document.heading(f"Verdict: {summary.verdict.kind}")
        document.finding(summary.verdict, started)
    if rest := summary.findings[_FINDINGS:]:
        document.heading("Smaller findings")
        document.items(f"{text(each.headline)} {code(each.where or '')}".strip() for each in rest)
    if lines := [line for line in summary.lines if line.where][:_LINES]:
        document.heading("The longest lines")
        document.items(
            f"{duration(line.step_ms)}: {code(without_folders(line.where or ''))}" for line in lines
        )
    facts = [read_facts(rank.metadata) for rank in trace.ranks]
    settings = (*_devices(trace), *(_settings(facts[0]) if facts else ()))
    document.job(filter(None, [_job.command(trace)]), (each.versions for each in facts), *settings)
    return document


def _steps(summary: Summary) -> str:
    timed = [rank for rank in summary.ranks if rank.median_step_ms]
    if not timed:
        return ""
    blamed = summary.findings[0].rank if summary.findings else None
    rank = max(timed, key=lambda rank: (rank.rank == blamed, rank.median_step_ms or 0))
    whose = f" on {rank.label}, one of {len(timed)}," * (len(timed) > 1)
    steps = plural(len(rank.steps), "step")
    said = f"The median of {steps}{whose} is {duration(rank.median_step_ms)}."
    times = {title: getattr(rank.phases, name, 0) for name, title in PHASE_TITLES.items()}
    whole = sum(times.values())
    shares = [f"{title} {ms / whole:.0%}" for title, ms in times.items() if ms > whole / 100]
    if device := rank.device:
        said += f" The device is idle for {device.idle_us / (device.span_us or 1):.0%} of the time."
    return said + f" On the host: {', '.join(shares)}." * bool(shares)


def _devices(trace: Trace) -> Iterator[str]:
    listed = (rank.metadata.get("deviceProperties") for rank in trace.ranks)
    devices = (device for each in listed if isinstance(each, list) for device in each)
    if names := {str(each.get("name")) for each in devices if isinstance(each, dict)}:
        yield ", ".join(sorted(names))


def _settings(facts: Facts) -> Iterator[str]:
    if facts.threads:
        cores = f" on {plural(facts.usage.cores, 'core')}" * bool(facts.usage.cores)
        yield f"{plural(facts.threads, 'intra-op thread')}{cores}"
    if facts.batch:
        yield f"Input: {', '.join(map(str, facts.batch))}"
    for each in facts.optimizers[:3]:
        values = ", ".join(f"{count:,} {kind} values" for kind, count in each.values.items())
        yield f"{each.name}{', fused' * each.fused}: {values}"
    for loader in facts.loaders[:3]:
        yield (
            f"DataLoader of {loader.dataset}: num_workers={loader.num_workers}, "
            f"persistent_workers={loader.persistent_workers}"
        )
    modes = {
        "autocast": any(call.autocast for call in facts.calls),
        "torch.compile": bool(facts.compilations),
        "anomaly mode": facts.anomaly_mode,
        "deterministic algorithms": facts.deterministic,
    }
    if on := [name for name, is_on in modes.items() if is_on]:
        yield f"On: {', '.join(on)}"
